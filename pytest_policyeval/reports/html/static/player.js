// Plays one episode's clips on one clock. A side that ends early holds its last frame.

const SPEEDS = [0.25, 1, 4];

class Player {
  /** `recordings` all have clips. Seconds are nominal, and so not shown, unless the task is `timed`. */
  constructor(recordings, timed) {
    this.timed = timed;
    this.lastStep = Math.max(1, ...recordings.map(({ clip }) => clip.steps));
    this.stepSeconds = recordings[0].clip.stepSeconds;
    this.stage = new Stage(recordings);
    this.screens = this.stage.screens;
    const seek = (step) => {
      this.pause();
      this.show(step);
    };
    this.plots = new Plots(recordings, this.lastStep, seek);
    this.toggle = button({ class: "play", click: () => (this.request ? this.pause() : this.play()) }, "Play");
    this.scrubber = element("input", {
      type: "range",
      max: this.lastStep,
      "aria-label": "Step",
      input: () => seek(this.scrubber.valueAsNumber),
    });
    this.clock = element("span", { class: "clock" });
    const speeds = SPEEDS.map((speed) => new Option(`${speed}×`, speed, speed === 1, speed === 1));
    this.speed = element("select", { "aria-label": "Speed" }, speeds);
    const stepBy = (change, label, sign) => button({ "aria-label": label, click: () => seek(this.step + change) }, sign);
    const failures = recordings.flatMap(({ role, clip }) => clip.failures.map(([step, name]) => ({ role, step, name })));
    const marks = failures.map(({ role, step }) => {
      return element("i", { class: `failure-mark ${role}`, style: `--share: ${step / this.lastStep}` });
    });
    const jumps = failures.map(({ role, step, name }) => {
      const whose = recordings.length > 1 ? `${role}: ` : "";
      return button({ class: "jump", click: () => seek(step) }, `${whose}“${name}” failed at step ${grouped(step)}`);
    });
    const transport = element(
      "div",
      { class: "transport" },
      this.toggle,
      stepBy(-1, "Back by one", "‹"),
      stepBy(1, "Forward by one", "›"),
      element("span", { class: "track" }, this.scrubber, marks),
      this.clock,
      this.speed,
    );
    const tools = element("div", { class: "toolbar" }, element("div", { class: "jumps" }, jumps), this.stage.controls);
    this.node = element("div", { class: "player" }, transport, tools, this.plots.node);
    // The first frames of two sides are alike. The policy's first failure, or else its ending, shows what went wrong.
    const [{ clip }] = recordings;
    this.show(clip.failures[0]?.[0] ?? clip.steps);
    this.untouched = true;
  }

  play() {
    let position = this.untouched || this.step >= this.lastStep ? 0 : this.step;
    let before;
    const tick = (now) => {
      position += ((now - (before ?? now)) / 1000 / this.stepSeconds) * Number(this.speed.value);
      before = now;
      this.show(Math.floor(position));
      if (position >= this.lastStep) this.pause();
      else this.request = requestAnimationFrame(tick);
    };
    this.request = requestAnimationFrame(tick);
    this.toggle.textContent = "Pause";
  }

  pause() {
    cancelAnimationFrame(this.request);
    this.request = null;
    this.toggle.textContent = "Play";
  }

  show(wanted) {
    const step = Math.max(0, Math.min(wanted, this.lastStep));
    this.untouched = false;
    if (step === this.step) return;
    this.scrubber.value = this.step = step;
    const seconds = this.timed ? ` · ${(step * this.stepSeconds).toFixed(2)} s` : "";
    this.clock.textContent = `step ${grouped(step)} of ${grouped(this.lastStep)}${seconds}`;
    this.stage.show(step);
    this.plots.show(step);
  }
}
