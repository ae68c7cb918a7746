// Adds the parts that need a script to a page that is already readable without one.

async function copyCommand(trigger) {
  const code = trigger.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    trigger.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard API.
    getSelection().selectAllChildren(code);
    trigger.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (trigger.textContent = "Copy"), 1500);
}

function start(article, data) {
  for (const node of article.querySelectorAll("[data-scripted]")) node.hidden = false;
  const episodes = new Episodes(data);
  new Grid(article.querySelector(".grid"), episodes);
  new Viewer(article.querySelector(".viewer"), episodes);
  new EpisodeTable(article.querySelector(".episode-table"), episodes);
  for (const root of article.querySelectorAll("[data-case]")) {
    showCase(root, data.cases[root.dataset.case], episodes.timed);
  }
  article.addEventListener("click", ({ target }) => {
    if (target.matches("[data-copy]")) copyCommand(target);
    if (target.matches("[data-episode]")) episodes.select(Number(target.dataset.episode), true);
  });
  article.querySelector("[data-unscripted]").remove();
}

const articles = document.querySelectorAll(".evaluation");
JSON.parse(document.getElementById("data").textContent).forEach((data, index) => start(articles[index], data));
