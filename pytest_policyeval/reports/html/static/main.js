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
  const grid = new Grid(article.querySelector(".grid"), episodes);
  const table = new EpisodeTable(article.querySelector(".episode-table"), episodes);
  new Viewer(article.querySelector(".viewer"), episodes, (episode) => table.showRow(episode));
  for (const root of article.querySelectorAll("[data-case]")) {
    showCase(root, data.cases[root.dataset.case], episodes.timed);
  }
  article.addEventListener("click", ({ target }) => {
    if (target.matches("[data-copy]")) copyCommand(target);
  });
  article.querySelector("[data-unscripted]").remove();
  return { article, episodes, grid, table };
}

const articles = document.querySelectorAll(".evaluation");
// An evaluation may be named "data" too, and its article then has the same id.
const evaluations = JSON.parse(document.querySelector("script#data").textContent);
const sections = evaluations.map((data, index) => start(articles[index], data));
const fitAllGrids = () => fitGrids(sections.map(({ grid }) => grid));
fitAllGrids();
// A scroll bar can narrow the page once the grids are drawn.
requestAnimationFrame(fitAllGrids);
addEventListener("resize", fitAllGrids);
new Router(sections);
