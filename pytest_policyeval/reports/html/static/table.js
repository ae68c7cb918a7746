// Every episode in a table that can be sorted and filtered. Only one page of it is ever in the document.

const TABLE_ROWS = 15;

/** A column of words. Each distinct value is ranked once, however many episodes have it. */
function wordColumn(title, column, cell = (text) => text) {
  const sorted = column.values.map((_, code) => code).sort((a, b) => column.values[a].localeCompare(column.values[b]));
  const ranks = [];
  sorted.forEach((code, rank) => (ranks[code] = rank));
  return {
    title,
    name: title.toLowerCase(),
    cell: (episode) => cell(valueAt(column, episode)),
    key: (episode) => ranks[column.codes[episode]],
  };
}

function numberColumn(title, key, cell) {
  return { title, name: title.toLowerCase(), key, cell, numeric: true };
}

/** Whether each episode regressed or improved. Regressions sort first, and unchanged episodes last. */
function changeColumn(episodes) {
  const changes = ["regressed", "improved"];
  const hasChanged = (episode) => changes.includes(episodes.mark(episode));
  return {
    title: "Change",
    name: "change",
    cell: (episode) => hasChanged(episode) && badge(episodes.mark(episode)),
    key: (episode) => (hasChanged(episode) ? changes.indexOf(episodes.mark(episode)) : changes.length),
  };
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
    (isPolicy || !judged) && wordColumn("Ending", side.endings),
    side.safety && wordColumn("Safety", side.safety, (word) => element("span", { class: word }, word)),
    judged && isPolicy && wordColumn("Missed", episodes.missedColumn(side)),
    numberColumn("Steps", (episode) => valueAt(side.steps, episode)[0], (episode) => valueAt(side.steps, episode)[1]),
    numberColumn("Reward", (episode) => side.rewardRanks[episode], (episode) => valueAt(side.rewards, episode)),
  ].filter(Boolean);
  for (const column of columns) column.name = `${side.role}-${column.name}`;
  const recorded = (episode) => recording(episode) && element("div", {}, link(recording(episode)));
  return { role: side.role, columns, recorded };
}

/** Sends a "change" event when the reader changes its filters, its order or its page. */
class EpisodeTable extends EventTarget {
  constructor(root, episodes) {
    super();
    this.root = root;
    this.episodes = episodes;
    const sides = episodes.sides.map((side) => sideColumns(episodes, side));
    const leading = this.leadingColumns();
    const recordings = {
      title: "Recording",
      name: "recording",
      key: (episode) => (episodes.has("recorded", episode) ? 0 : 1),
      cell: (episode) =>
        episodes.has("recorded", episode)
          ? sides.map((side) => side.recorded(episode))
          : element("span", { class: "quiet" }, "not recorded"),
    };
    const seed = (episode) => episodes.seeds[episode];
    const seeds = numberColumn("Seed", seed, (episode) => String(seed(episode)));
    this.columns = [...leading, ...sides.flatMap((side) => side.columns), seeds, recordings];
    this.headers = this.columns.map((column) =>
      cellOf("th", column, button({ click: () => this.sortBy(column) }, column.title)),
    );
    const spans = sides.map(({ role, columns }) => element("th", { colspan: columns.length, class: role }, role));
    const gap = (colspan) => element("td", { colspan });
    const groups = element("tr", { class: "roles" }, gap(leading.length), spans, gap(2));
    const head = element("thead", {}, episodes.hasBaseline && groups, element("tr", {}, this.headers));
    this.body = element("tbody");

    this.filters = new Filters(episodes, (isNewStep) => {
      this.filter();
      this.announce(isNewStep);
    });
    this.pager = new Pager((start) => {
      this.showPage(start);
      this.announce(false);
    });
    root.append(
      element("div", { class: "toolbar" }, this.filters.node, this.pager.node),
      element("div", { class: "scrolls" }, element("table", {}, head, this.body)),
    );
    episodes.addEventListener("select", () => this.markSelectedRow());
    this.restore(new URLSearchParams());
  }

  leadingColumns() {
    const { episodes } = this;
    const link = (episode) => episodes.link(episode, this.query());
    const columns = [numberColumn("Episode", (episode) => episode, link)];
    if (episodes.paired) columns.push(changeColumn(episodes));
    return columns;
  }

  announce(isNewStep) {
    this.dispatchEvent(new CustomEvent("change", { detail: { isNewStep } }));
  }

  /** Returns the filters, the order and the page as the address holds them. Defaults are left out. */
  query() {
    const query = this.filters.query();
    if (this.direction < 0) query.set("sort", `-${this.sorted.name}`);
    else if (this.sorted !== this.columns[0]) query.set("sort", this.sorted.name);
    if (this.start > 0) query.set("page", this.start / TABLE_ROWS + 1);
    return query;
  }

  /** Shows the view that `query` describes, and ignores what does not apply to these episodes. */
  restore(query) {
    this.filters.restore(query);
    const sort = query.get("sort") ?? "";
    const column = this.columns.find(({ name }) => name === sort.replace(/^-/, ""));
    this.sort(column ?? this.columns[0], column && sort.startsWith("-") ? -1 : 1);
    this.matches = this.filters.apply(this.order);
    const lastPage = Math.ceil(this.matches.length / TABLE_ROWS);
    const page = Math.min(Number.parseInt(query.get("page"), 10) || 1, lastPage);
    this.showPage(Math.max(page - 1, 0) * TABLE_ROWS);
  }

  sortBy(column) {
    this.sort(column, column === this.sorted ? -this.direction : 1);
    this.filter();
    this.announce(false);
  }

  sort(column, direction) {
    this.sorted = column;
    this.direction = direction;
    const keys = Float64Array.from(this.episodes.seeds, (_, episode) => direction * column.key(episode));
    this.order = Uint32Array.from(keys.keys()).sort((a, b) => keys[a] - keys[b] || a - b);
    for (const each of this.headers) each.removeAttribute("aria-sort");
    const header = this.headers[this.columns.indexOf(column)];
    header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  }

  filter() {
    this.matches = this.filters.apply(this.order);
    this.showPage(0);
  }

  showPage(start) {
    this.start = start;
    const page = [...this.matches.subarray(start, start + TABLE_ROWS)];
    const cells = (episode) => this.columns.map((column) => cellOf("td", column, column.cell(episode)));
    replaceContent(this.body, page.map((episode) => element("tr", {}, cells(episode))));
    this.markSelectedRow();
    const total = this.matches.length;
    const label = `${grouped(start + 1)} to ${grouped(start + page.length)} of ${grouped(total)}`;
    this.pager.show(start, TABLE_ROWS, total, total > 0 ? label : "No episode matches");
  }

  linkTo(episode) {
    return this.body.querySelector(`[data-episode="${episode}"]`);
  }

  markSelectedRow() {
    this.body.querySelector(".selected")?.classList.remove("selected");
    this.linkTo(this.episodes.selected)?.closest("tr").classList.add("selected");
  }

  /** Turns to the page that has the episode. Filters that hide it are cleared. */
  showRow(episode) {
    const isHidden = !this.matches.includes(episode);
    if (isHidden) {
      this.filters.restore(new URLSearchParams());
      this.filter();
    }
    const position = this.matches.indexOf(episode);
    this.showPage(position - (position % TABLE_ROWS));
    this.announce(isHidden);
    this.focusRow(episode);
  }

  focusRow(episode) {
    const link = this.linkTo(episode);
    link?.focus({ preventScroll: true });
    link?.scrollIntoView({ block: "center" });
  }
}
