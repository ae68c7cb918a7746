// One evaluation's episodes, read from the columns that episodes.py writes, and which of them is selected.

const MARKS = {
  regressed: { sign: "▼", title: "Regressed" },
  improved: { sign: "▲", title: "Improved" },
  failed: { sign: "✕", title: "Failed", paired: "Both failed" },
  succeeded: { sign: "✓", title: "Succeeded", paired: "Both succeeded" },
  ran: { sign: "", title: "No rule" },
  problem: { sign: "!", title: "Simulation problem" },
  recorded: { sign: "●", title: "Recorded" },
};

function valueAt(column, episode) {
  return column.values[column.codes[episode]];
}

function badge(mark, text = mark) {
  return element("span", { class: `badge ${mark}` }, `${MARKS[mark].sign} ${text}`.trim());
}

/** Shows on a link whether its episode plays. */
function markLink(link, plays) {
  link.classList.toggle("plays", plays);
  link.setAttribute("title", plays ? "Plays on this page" : "Has no recording that plays on this page");
  // A point in a chart has its own title, which hides the link's.
  if (plays) link.querySelector("title")?.append(" (plays on this page)");
  return link;
}

class Episodes extends EventTarget {
  constructor(data) {
    super();
    Object.assign(this, data);
    this.name = decodeURIComponent(data.anchor);
    this.length = data.seeds.length;
    this.hasBaseline = data.sides.length > 1;
    this.judged = !("ran" in data.counts);
    this.problems = new Set(data.problems);
    this.recorded = new Map();
    for (const each of data.recordings) {
      this.recorded.set(each.episode, { ...this.recorded.get(each.episode), [each.role]: each });
    }
    this.selected = data.first;
  }

  /** `reveal` asks for the episode to be scrolled to, where it was chosen from elsewhere on the page. */
  select(episode, reveal = false) {
    this.selected = episode;
    this.dispatchEvent(new CustomEvent("select", { detail: { reveal } }));
  }

  mark(episode) {
    return valueAt(this.marks, episode);
  }

  has(mark, episode) {
    if (mark === "problem") return this.problems.has(episode);
    if (mark === "recorded") return this.recorded.has(episode);
    return this.mark(episode) === mark;
  }

  marksInUse() {
    return Object.keys(MARKS).filter((mark) => mark in this.counts);
  }

  /** The marks describe both sides only where the episodes are paired. Otherwise they describe the policy. */
  title(mark) {
    return (this.paired && MARKS[mark].paired) || MARKS[mark].title;
  }

  recording(side, episode) {
    return this.recorded.get(episode)?.[side.role];
  }

  plays(episode) {
    return this.sides.some((side) => this.recording(side, episode)?.clip);
  }

  /** `query` is the view of the table that the link keeps. */
  link(episode, query = "") {
    const href = formatAddress(this.anchor, episode, query);
    const link = element("a", { class: "episode", href, "data-episode": episode }, String(episode));
    return markLink(link, this.plays(episode));
  }

  /** The names of the required checks that did not hold, for each distinct set of answers. */
  missedColumn(side) {
    const missed = (letters) => this.checkNames.filter((_, check) => letters[check] === "N").join(", ");
    return { values: side.checks.values.map(missed), codes: side.checks.codes };
  }

  command(episode) {
    return valueAt(this.commands, episode)?.join(episode);
  }
}
