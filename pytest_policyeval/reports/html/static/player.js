// Plays one episode's clips on one clock. A side that ends early holds its last frame.

const SPEEDS = [0.25, 1, 4];

class Screen {
  constructor({ role, episode, clip }) {
    this.clip = clip;
    this.image = element("img", { alt: `The ${role} in episode ${episode}` });
    this.ending = element("span", { class: "ending" }, `ended on step ${grouped(clip.steps)}`);
    this.node = element("div", { class: "screen" }, this.image, this.ending);
  }

  show(step) {
    const frame = Math.max(0, latest(this.clip.frameSteps, step));
    if (frame !== this.frame) this.image.src = `data:image/jpeg;base64,${this.clip.frames[frame]}`;
    this.frame = frame;
    this.ending.hidden = step < this.clip.steps;
  }
}

class Player {
  /** `recordings` all have clips. Seconds are nominal, and so not shown, unless the task is `timed`. */
  constructor(recordings, timed) {
    this.timed = timed;
    this.lastStep = Math.max(1, ...recordings.map(({ clip }) => clip.steps));
    this.stepSeconds = recordings[0].clip.stepSeconds;
    const withFrames = recordings.filter(({ clip }) => clip.frames.length > 0);
    this.screens = new Map(withFrames.map((recording) => [recording.role, new Screen(recording)]));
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
    const transport = element("div", { class: "transport" }, this.toggle, this.scrubber, this.clock, this.speed);
    this.node = element("div", { class: "player" }, transport, this.plots.node);
    // The first frames of two sides are alike. The policy's ending shows what went wrong.
    this.show(recordings[0].clip.steps);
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
    for (const screen of this.screens.values()) screen.show(step);
    this.plots.show(step);
  }
}
