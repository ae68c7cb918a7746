// The address holds the view: #EVALUATION/episode-N?outcome=failed&sort=-policy-reward&page=2
// The episode and the query are optional. links.py writes the same addresses.

// Browsers refuse an address that changes as fast as a held key repeats.
const ADDRESS_DELAY_MS = 100;

function decodedName(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    // A name that was typed by hand may hold a bare "%".
    return text;
  }
}

function parseAddress(hash) {
  const [, path, query] = hash.match(/^#?([^?]*)\??(.*)$/);
  const [, name, episode] = path.match(/^(.*?)(?:\/episode-(\d+))?$/);
  return {
    name: decodedName(name),
    episode: episode === undefined ? null : Number(episode),
    query: new URLSearchParams(query),
  };
}

function formatAddress(anchor, episode, query = "") {
  let address = `#${anchor}`;
  if (episode !== null) address += `/episode-${episode}`;
  if (String(query) !== "") address += `?${query}`;
  return address;
}

/** Keeps the address and the page in step. A section is one evaluation's article, episodes and table. */
class Router {
  constructor(sections) {
    this.sections = sections;
    this.restoring = false;
    for (const section of sections) {
      section.episodes.addEventListener("select", () => this.episodeChosen(section));
      section.table.addEventListener("change", ({ detail }) => this.tableChanged(section, detail.isNewStep));
    }
    // The links that scripts made are marked already.
    for (const link of document.querySelectorAll("a.episode:not([data-episode])")) {
      const { name, episode } = parseAddress(link.getAttribute("href"));
      markLink(link, this.sectionNamed(name, link).episodes.plays(episode));
    }
    document.addEventListener("click", (event) => this.follow(event));
    addEventListener("popstate", () => this.restore());
    this.restore(true);
  }

  /** Of two evaluations with one name, a link means the one that it is in. */
  sectionNamed(name, link = null) {
    const named = this.sections.filter(({ episodes }) => episodes.name === name);
    return named.find(({ article }) => article.contains(link)) ?? named[0];
  }

  /** Returns the episode that the address names in this section, or null. */
  openEpisode(section) {
    const { name, episode } = parseAddress(location.hash);
    return name === section.episodes.name ? episode : null;
  }

  write(section, episode, isNewStep) {
    clearTimeout(this.timer);
    const address = formatAddress(section.episodes.anchor, episode, section.table.query());
    if (address === location.hash) return;
    if (isNewStep) history.pushState({}, "", address);
    else history.replaceState({}, "", address);
  }

  /** Stepping through the grid adds one entry to the history, however many episodes it passes. */
  episodeChosen(section) {
    if (this.restoring) return;
    const { selected } = section.episodes;
    if (this.openEpisode(section) === null) return this.write(section, selected, true);
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.write(section, selected, false), ADDRESS_DELAY_MS);
  }

  tableChanged(section, isNewStep) {
    const isElsewhere = parseAddress(location.hash).name !== section.episodes.name;
    const episode = this.openEpisode(section) === null ? null : section.episodes.selected;
    this.write(section, episode, isNewStep || isElsewhere);
  }

  /** Opens the episode of a link that was clicked, and keeps the table's filters. */
  follow(event) {
    const link = event.target.closest("a.episode");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    const { name, episode } = parseAddress(link.getAttribute("href"));
    const section = this.sectionNamed(name, link);
    if (link.closest(".episode-table")) {
      // Back then returns to this table as it is now, and to this row.
      this.tableChanged(section, false);
      history.replaceState({ row: episode }, "");
    }
    this.write(section, episode, true);
    this.select(section, episode, true);
  }

  /** Selects an episode without writing the address. */
  select(section, episode, reveal) {
    this.restoring = true;
    section.episodes.select(episode, reveal);
    this.restoring = false;
  }

  /** Shows what the address says. */
  restore(isLoading = false) {
    clearTimeout(this.timer);
    const { name, episode, query } = parseAddress(location.hash);
    const section = this.sectionNamed(name);
    // The browser itself scrolls to where the reader was in an entry that they have seen.
    const reveal = isLoading || history.state === null;
    if (history.state === null) history.replaceState({}, "");
    if (!section) {
      for (const each of this.sections) this.show(each, null, new URLSearchParams(), false);
      return;
    }
    this.show(section, episode, query, reveal);
    if (history.state.row !== undefined) section.table.focusRow(history.state.row);
  }

  show(section, episode, query, reveal) {
    const { article, episodes, table } = section;
    if (String(query) !== String(table.query())) table.restore(query);
    const exists = episode !== null && episode < episodes.length;
    const missing = article.querySelector(".no-such-episode");
    missing.hidden = episode === null || exists;
    if (exists && reveal) return this.select(section, episode, true);

    const wanted = exists ? episode : episodes.first;
    if (wanted !== episodes.selected) this.select(section, wanted, false);
    if (!reveal) return;
    if (!missing.hidden) missing.scrollIntoView();
    else if (String(query) !== "") table.root.scrollIntoView();
    else article.scrollIntoView();
  }
}
