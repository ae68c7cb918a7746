// The selected episode: how each side did, its recordings, and the command that runs it again.

const ANSWERS = { y: ["held", "✓", "yes"], N: ["missed", "✕", "NO"], n: ["optional", "○", "no, not required"] };
const SHORTCUTS_SHOWN = 12;

function commandBox(command) {
  const copy = button({ "data-copy": "" }, "Copy");
  return element("div", { class: "command" }, element("small", {}, "Replay"), element("code", {}, command), copy);
}

class Viewer {
  /** `showRow` is called with an episode, to go to its row in the table. */
  constructor(root, episodes, showRow) {
    this.episodes = episodes;
    this.heading = element("h4", { tabindex: -1, "aria-live": "polite" });
    this.shortcuts = [...episodes.recorded].slice(0, SHORTCUTS_SHOWN).map(([episode, byRole]) => {
      const [{ reason }] = Object.values(byRole);
      const link = episodes.link(episode);
      link.title = `${link.title}: ${reason}`;
      return link;
    });
    const toRow = button({ class: "to-row", click: () => showRow(episodes.selected) }, "Go to its row");
    const shortcuts = element("div", { class: "shortcuts", role: "group", "aria-label": "Recorded episodes" });
    if (this.shortcuts.length > 0) shortcuts.append("Recorded", ...this.shortcuts);
    this.body = element("div");
    root.append(element("div", { class: "toolbar" }, this.heading, toRow, shortcuts), this.body);
    episodes.addEventListener("select", ({ detail }) => {
      this.show(episodes.selected);
      if (!detail.reveal) return;
      this.heading.focus({ preventScroll: true });
      root.scrollIntoView();
    });
    this.show(episodes.selected);
  }

  show(episode) {
    const { episodes } = this;
    this.player?.pause();
    const playable = episodes.sides.map((side) => episodes.recording(side, episode)).filter((each) => each?.clip);
    this.player = playable.length > 0 ? new Player(playable, episodes.timed) : null;
    const mark = episodes.mark(episode);
    replaceContent(
      this.heading,
      `Episode ${episode} `,
      element("small", {}, `seed ${episodes.seeds[episode]} `),
      episodes.paired && badge(mark, episodes.title(mark).toLowerCase()),
    );
    for (const each of this.shortcuts) each.setAttribute("aria-current", Number(each.dataset.episode) === episode);
    const command = episodes.command(episode);
    const conditions = valueAt(episodes.conditions, episode);
    replaceContent(
      this.body,
      conditions !== "" && element("p", { class: "quiet conditions" }, conditions),
      element("div", { class: "sides" }, episodes.sides.map((side) => this.side(side, episode))),
      this.player?.node,
      command && commandBox(command),
    );
  }

  side(side, episode) {
    const recording = this.episodes.recording(side, episode);
    const screen = this.player?.screens.get(side.role);
    const links = recording?.links.map(([title, href]) => element("a", { href }, title));
    const outcome = valueAt(side.outcomes, episode);
    const [count, steps] = valueAt(side.steps, episode);
    const cause = valueAt(side.causes, episode);
    const ending = valueAt(side.endings, episode) + (cause && ` (${cause})`);
    const ended = `${ending} after ${steps} step${count === 1 ? "" : "s"}`;
    return element(
      "div",
      { class: "side", "data-role": side.role },
      element(
        "p",
        { class: "who" },
        element("i", { class: `key ${side.role}` }),
        element("span", {}, element("b", { class: side.role }, side.label), " ", element("small", {}, side.role)),
        outcome !== "ran" && badge(outcome),
      ),
      screen?.node ?? element("p", { class: "no-screen" }, this.whyNoScreen(recording)),
      element("p", {}, `${ended}, reward ${valueAt(side.rewards, episode)}`),
      element(
        "div",
        { class: "facts" },
        element("ul", { class: "answers" }, this.answers(side, episode)),
        links && element("p", { class: "files" }, links),
      ),
    );
  }

  whyNoScreen(recording) {
    if (!recording) return "not recorded";
    if (recording.clip?.scene) return "This browser has no WebGL 2, and this page has no camera frames of the episode.";
    if (recording.noVideo) return `No video: ${recording.noVideo}`;
    return "This page has room for only the first videos. Open the files below to watch this one.";
  }

  answers(side, episode) {
    return [...valueAt(side.checks, episode)].map((letter, check) => {
      if (!(letter in ANSWERS)) return null;
      const [kind, sign, answer] = ANSWERS[letter];
      const note = side.notes[episode]?.[check];
      return element(
        "li",
        { class: kind },
        element("i", { role: "img", "aria-label": answer, title: answer }, sign),
        ` ${this.episodes.checkNames[check]}`,
        note && element("small", {}, ` ${note}`),
      );
    });
  }
}
