// The filters of the episode table. An episode is listed if it passes all of them.

/** A choice has a value for the address, a title for the reader, and a test of an episode. */
function choice(value, title, test) {
  return { value, title, test };
}

function outcomeChoices(episodes) {
  const [policy] = episodes.sides;
  const outcomeIs = (outcome) => (episode) => valueAt(policy.outcomes, episode) === outcome;
  const has = (mark) => (episode) => episodes.has(mark, episode);
  const choices = [
    choice("failed", "Failed", outcomeIs("failed")),
    choice("succeeded", "Succeeded", outcomeIs("succeeded")),
  ];
  if (episodes.hasBaseline) {
    const [, baseline] = episodes.sides;
    const both = (outcome) => (episode) =>
      outcomeIs(outcome)(episode) && valueAt(baseline.outcomes, episode) === outcome;
    choices.push(
      choice("regressed", "Regressed", has("regressed")),
      choice("improved", "Improved", has("improved")),
      choice("both-failed", "Both failed", both("failed")),
      choice("both-succeeded", "Both succeeded", both("succeeded")),
    );
  }
  return [...choices, choice("problem", "Simulation problem", has("problem"))];
}

function endingChoices(episodes) {
  const { endings } = episodes.sides[0];
  return endings.values.map((ending, code) => choice(ending, ending, (episode) => endings.codes[episode] === code));
}

function checkChoices(episodes) {
  const { checks } = episodes.sides[0];
  const answerIn = (letters, check) => (episode) => letters.includes(valueAt(checks, episode)[check]);
  return [
    ...episodes.checkNames.map((name, check) => choice(`missed:${name}`, `Missed: ${name}`, answerIn("Nn", check))),
    ...episodes.checkNames.map((name, check) => choice(`held:${name}`, `Held: ${name}`, answerIn("y", check))),
  ];
}

function safetyChoices(episodes) {
  const [policy] = episodes.sides;
  if (!policy.safety) return [];
  const certifiedFailures = new Set(policy.certifiedFailures);
  const certifiedUnsafe = new Set(policy.certifiedUnsafe);
  const isUnsafe = (episode) => valueAt(policy.safety, episode) === "unsafe";
  return [
    choice("unsafe", "Unsafe", isUnsafe),
    choice("safe", "Safe", (episode) => !isUnsafe(episode)),
    choice("certified-unsafe", "Certified, but unsafe", (episode) => certifiedUnsafe.has(episode)),
    choice("certified-failed", "Certified, but failed", (episode) => certifiedFailures.has(episode)),
  ];
}

function recordingChoices(episodes) {
  return [
    choice("plays", "Plays here", (episode) => episodes.plays(episode)),
    choice("recorded", "Recorded", (episode) => episodes.has("recorded", episode)),
    choice("none", "Not recorded", (episode) => !episodes.has("recorded", episode)),
  ];
}

/** A menu of the choices that some episode passes, each with its count. */
function menuFilter(name, title, allChoices, episodes, changed) {
  const choices = new Map();
  // Without autocomplete="off", a browser refills the control after Back, and the table does not hear of it.
  const control = element("select", { name, "aria-label": title, autocomplete: "off", change: () => changed(true) });
  control.append(new Option("Any", ""));
  for (const each of allChoices) {
    const count = episodes.seeds.filter((_, episode) => each.test(episode)).length;
    if (count === 0) continue;
    choices.set(each.value, each);
    control.append(new Option(`${each.title} (${grouped(count)})`, each.value));
  }
  if (choices.size === 0) return null;
  return {
    name,
    title,
    control,
    set: (value) => (control.value = choices.has(value) ? value : ""),
    test: () => choices.get(control.value).test,
  };
}

function numberFilter(episodes, changed) {
  const control = element("input", { type: "search", autocomplete: "off", input: () => changed(false) });
  return {
    name: "number",
    title: "Episode or seed",
    control,
    set: (value) => (control.value = value),
    test() {
      const typed = control.value.trim();
      return (episode) => String(episode) === typed || String(episodes.seeds[episode]) === typed;
    },
  };
}

class Filters {
  /** `changed` is called with whether the change deserves an entry of its own in the browser's history. */
  constructor(episodes, changed) {
    const menu = (name, title, choices) => menuFilter(name, title, choices, episodes, changed);
    this.all = [
      menu("outcome", "Outcome", outcomeChoices(episodes)),
      menu("ending", "Ending", endingChoices(episodes)),
      menu("check", "Check", checkChoices(episodes)),
      menu("safety", "Safety", safetyChoices(episodes)),
      menu("recording", "Recording", recordingChoices(episodes)),
      numberFilter(episodes, changed),
    ].filter(Boolean);
    const clear = () => {
      this.restore(new URLSearchParams());
      changed(true);
    };
    const labels = this.all.map(({ title, control }) => element("label", {}, element("small", {}, title), control));
    this.node = element("div", { class: "filters" }, labels, button({ click: clear }, "Clear filters"));
  }

  active() {
    return this.all.filter(({ control }) => control.value.trim() !== "");
  }

  query() {
    return new URLSearchParams(this.active().map(({ name, control }) => [name, control.value]));
  }

  restore(query) {
    for (const filter of this.all) filter.set(query.get(filter.name) ?? "");
  }

  apply(episodeNumbers) {
    const tests = this.active().map((filter) => filter.test());
    return episodeNumbers.filter((episode) => tests.every((test) => test(episode)));
  }
}
