// Shows an episode's sides as 3D scenes or as camera frames, with the controls that choose how.

// The camera keeps its height until the robot has risen or fallen by this share of its first distance.
const HEIGHT_SLACK = 0.15;

class Screen {
  constructor({ role, episode, clip }, stage) {
    this.clip = clip;
    const label = `The ${role} in episode ${episode}`;
    if (clip.frames.length > 0) this.image = element("img", { alt: label });
    if (clip.scene && stage.orbit) {
      this.scene = new Scene(clip.scene);
      const hint = "Drag, or use the arrow keys, to turn. Click and scroll, or use + and -, to zoom.";
      const attributes = { tabindex: 0, role: "img", "aria-label": `${label}, in 3D`, title: hint };
      this.canvas = element("canvas", { ...attributes, ...stage.orbit.listeners() });
      // A page may have hundreds of screens, so only those in view are painted.
      new IntersectionObserver((entries) => {
        this.isInView = entries.at(-1).isIntersecting;
        stage.redraw();
      }).observe(this.canvas);
      new ResizeObserver(() => stage.redraw()).observe(this.canvas);
    }
    this.ending = element("span", { class: "ending" });
    this.node = element("div", { class: "screen" }, this.canvas, this.image, this.ending);
  }

  show(step, prefersFrames) {
    const showsFrames = Boolean(this.image) && (prefersFrames || !this.canvas);
    if (this.canvas) this.canvas.hidden = showsFrames;
    if (this.image) this.image.hidden = !showsFrames;
    const steps = showsFrames ? this.clip.frameSteps : this.clip.scene.steps;
    const sample = Math.max(0, latest(steps, step));
    if (showsFrames && sample !== this.frame) {
      this.image.src = `data:image/jpeg;base64,${this.clip.frames[sample]}`;
      this.frame = sample;
    }
    const hasEnded = step >= this.clip.steps;
    this.ending.textContent = `${hasEnded ? "ended on step" : "as at step"} ${grouped(steps[sample])}`;
    this.ending.hidden = !hasEnded && (showsFrames || steps[sample] === step);
  }

  /** The point that a following camera looks at. */
  followedAt(step) {
    const [x, y, z] = this.scene.centreAt(step);
    const slack = HEIGHT_SLACK * this.clip.scene.view.distance;
    return [x, y, clamped(this.scene.centreAt(0)[2], z - slack, z + slack)];
  }

  paint(solids, camera) {
    const { canvas } = this;
    const pixels = (length) => Math.max(1, Math.round(length * Math.min(2, devicePixelRatio)));
    const [width, height] = [pixels(canvas.clientWidth), pixels(canvas.clientHeight)];
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const tile = 10 ** Math.round(Math.log10(this.clip.scene.view.distance / 3)) / 2;
    Painter.shared.paint(canvas, solids, camera, tile);
  }
}

class Stage {
  /** `recordings` all have clips, and the policy's is the first. */
  constructor(recordings) {
    const view = recordings.find(({ clip }) => clip.scene)?.clip.scene.view;
    if (view && Painter.shared) this.orbit = new Orbit(view, () => this.redraw());
    const shown = recordings.filter(({ clip }) => clip.frames.length > 0 || (clip.scene && this.orbit));
    this.screens = new Map(shown.map((recording) => [recording.role, new Screen(recording, this)]));
    this.scenes = [...this.screens.values()].filter((screen) => screen.scene);
    this.controls = this.orbit && this.makeControls();
  }

  makeControls() {
    const changed = () => this.show(this.step);
    this.follow = element("input", { type: "checkbox", checked: "", change: changed });
    this.ghost = element("input", { type: "checkbox", change: changed });
    this.frames = element("input", { type: "checkbox", change: changed });
    const hasFrames = this.scenes.some((screen) => screen.image);
    return element(
      "div",
      { class: "view-controls", role: "group", "aria-label": "View" },
      element("label", {}, this.follow, "Follow"),
      this.scenes.length > 1 && element("label", {}, this.ghost, "Baseline as a ghost"),
      hasFrames && element("label", {}, this.frames, "Camera frames"),
      button({ "aria-label": "Zoom in", click: () => this.orbit.move(0, 0, KEY_ZOOMS["+"]) }, "+"),
      button({ "aria-label": "Zoom out", click: () => this.orbit.move(0, 0, KEY_ZOOMS["-"]) }, "−"),
      button({ click: () => this.orbit.reset() }, "Reset view"),
    );
  }

  show(step) {
    this.step = step;
    for (const screen of this.screens.values()) screen.show(step, this.frames?.checked);
    this.redraw();
  }

  redraw() {
    const { step } = this;
    const [policy, baseline] = this.scenes;
    for (const screen of this.scenes) {
      if (this.follow.checked) screen.target = screen.followedAt(step);
      if (!screen.isInView || screen.canvas.hidden) continue;
      const solids = screen.scene.solidsAt(step);
      if (screen === policy && this.ghost.checked) solids.push(...baseline.scene.ghostAt(step));
      screen.paint(solids, this.orbit.lookingAt(screen.target));
    }
  }
}
