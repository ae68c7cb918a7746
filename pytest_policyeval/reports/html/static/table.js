// Every episode in a table that can be sorted and filtered. Only one page of it is ever in the document.

const TABLE_ROWS = 15;

/** A column of words. Each distinct value is ranked and searched once, however many episodes have it. */
function wordColumn(title, column, cell = (text) => text) {
  const sorted = column.values.map((_, code) => code).sort((a, b) => column.values[a].localeCompare(column.values[b]));
  const ranks = [];
  sorted.forEach((code, rank) => (ranks[code] = rank));
  return {
    title,
    cell: (episode) => cell(valueAt(column, episode)),
    key: (episode) => ranks[column.codes[episode]],
    finder(query) {
      const found = column.values.map((text) => text.toLowerCase().includes(query));
      return (episode) => found[column.codes[episode]];
    },
  };
}

function numberColumn(title, key, cell) {
  return { title, key, cell, numeric: true };
}

function cellOf(tag, column, content) {
  return element(tag, column.numeric ? { class: "numeric" } : {}, content);
}

function sideColumns(episodes, side) {
  const { judged } = episodes;
  const recording = (episode) => episodes.recording(side, episode);
  const link = ({ name, links }) => element("a", { href: links.find(([title]) => title === "MCAP")[1] }, name);
  const isPolicy = side === episodes.sides[0];
  const columns = [
    judged && wordColumn("Outcome", side.outcomes, (outcome) => badge(outcome)),
    judged && isPolicy && wordColumn("Missed", episodes.missedColumn(side)),
    (isPolicy || !judged) && wordColumn("Ending", side.endings),
    numberColumn("Steps", (episode) => valueAt(side.steps, episode)[0], (episode) => valueAt(side.steps, episode)[1]),
    numberColumn("Reward", (episode) => side.rewardRanks[episode], (episode) => valueAt(side.rewards, episode)),
  ].filter(Boolean);
  const recorded = (episode) => recording(episode) && element("div", {}, link(recording(episode)));
  return { role: side.role, columns, recorded };
}

class EpisodeTable {
  constructor(root, episodes) {
    this.episodes = episodes;
    const sides = episodes.sides.map((side) => sideColumns(episodes, side));
    const leading = this.leadingColumns();
    const recordings = {
      title: "Recording",
      key: (episode) => (episodes.has("recorded", episode) ? 0 : 1),
      cell: (episode) =>
        episodes.has("recorded", episode)
          ? sides.map((side) => side.recorded(episode))
          : element("span", { class: "quiet" }, "not recorded"),
    };
    this.columns = [...leading, ...sides.flatMap((side) => side.columns), recordings];
    this.headers = this.columns.map((column) =>
      cellOf("th", column, button({ click: () => this.sortBy(column) }, column.title)),
    );
    const spans = sides.map(({ role, columns }) => element("th", { colspan: columns.length, class: role }, role));
    const groups = element("tr", { class: "roles" }, element("td", { colspan: leading.length }), spans, element("td"));
    const head = element("thead", {}, episodes.paired && groups, element("tr", {}, this.headers));
    this.body = element("tbody");

    this.mark = element(
      "select",
      { "aria-label": "Show", change: () => this.filter() },
      new Option("All episodes", ""),
      episodes.marksInUse().map((mark) => new Option(`${episodes.title(mark)} (${episodes.counts[mark]})`, mark)),
    );
    this.query = element("input", {
      type: "search",
      placeholder: "Episode, seed, check or ending",
      "aria-label": "Filter by episode, seed, check or ending",
      input: () => this.filter(),
    });
    this.pager = new Pager((start) => this.showPage(start));
    const filters = element("div", { class: "filters" }, this.mark, this.query);
    root.append(
      element("div", { class: "toolbar" }, filters, this.pager.node),
      element("div", { class: "scrolls" }, element("table", {}, head, this.body)),
    );
    this.sortBy(this.columns[0]);
  }

  leadingColumns() {
    const { episodes } = this;
    const open = (episode) =>
      button({ class: "link", "data-episode": episode, "aria-label": `Show episode ${episode}` }, String(episode));
    const exactly = (column) => ({ ...column, finder: (query) => (episode) => String(column.key(episode)) === query });
    const seed = (episode) => episodes.seeds[episode];
    const codes = episodes.seeds.map((_, episode) => ({ regressed: 0, improved: 1 })[episodes.mark(episode)] ?? 2);
    const values = ["regressed", "improved", ""];
    const changes = wordColumn("Change", { values, codes }, (mark) => mark && badge(mark));
    return [
      exactly(numberColumn("Episode", (episode) => episode, open)),
      exactly(numberColumn("Seed", seed, (episode) => String(seed(episode)))),
      episodes.paired && episodes.judged && { ...changes, key: (episode) => codes[episode] },
    ].filter(Boolean);
  }

  sortBy(column) {
    this.direction = column === this.sorted ? -this.direction : 1;
    this.sorted = column;
    const keys = Float64Array.from(this.episodes.seeds, (_, episode) => this.direction * column.key(episode));
    this.order = Uint32Array.from(keys.keys()).sort((a, b) => keys[a] - keys[b] || a - b);
    for (const each of this.headers) each.removeAttribute("aria-sort");
    const header = this.headers[this.columns.indexOf(column)];
    header.setAttribute("aria-sort", this.direction > 0 ? "ascending" : "descending");
    this.filter();
  }

  filter() {
    const [mark, query] = [this.mark.value, this.query.value.trim().toLowerCase()];
    const finders = this.columns.filter((column) => column.finder).map((column) => column.finder(query));
    this.matches = this.order.filter(
      (episode) => (!mark || this.episodes.has(mark, episode)) && (!query || finders.some((finds) => finds(episode))),
    );
    this.showPage(0);
  }

  showPage(start) {
    const page = [...this.matches.subarray(start, start + TABLE_ROWS)];
    const cells = (episode) => this.columns.map((column) => cellOf("td", column, column.cell(episode)));
    replaceContent(this.body, page.map((episode) => element("tr", {}, cells(episode))));
    const total = this.matches.length;
    const label = `${grouped(start + 1)} to ${grouped(start + page.length)} of ${grouped(total)}`;
    this.pager.show(start, TABLE_ROWS, total, total > 0 ? label : "No episode matches");
  }
}
