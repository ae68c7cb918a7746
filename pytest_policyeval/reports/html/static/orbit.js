// The camera that an episode's screens share, and the pointer and keys that move it.

const DEGREES_PER_PIXEL = 0.4;
const KEY_TURNS = { ArrowLeft: [10, 0], ArrowRight: [-10, 0], ArrowUp: [0, -10], ArrowDown: [0, 10] };
const KEY_ZOOMS = { "+": 0.8, "=": 0.8, "-": 1.25 };
const MOST_ZOOM = 20;

function clamped(value, low, high) {
  return Math.max(low, Math.min(value, high));
}

class Orbit {
  /** `changed` is called after every move. */
  constructor(view, changed) {
    this.view = view;
    this.changed = changed;
    this.place(view);
  }

  place({ azimuth, elevation, distance }) {
    this.azimuth = azimuth;
    this.elevation = clamped(elevation, -89, 89);
    this.distance = clamped(distance, this.view.distance / MOST_ZOOM, this.view.distance * MOST_ZOOM);
  }

  move(left, up, zoom) {
    this.place({ azimuth: this.azimuth + left, elevation: this.elevation + up, distance: this.distance * zoom });
    this.changed();
  }

  reset() {
    this.place(this.view);
    this.changed();
  }

  lookingAt(target) {
    const [azimuth, elevation] = [this.azimuth, this.elevation].map((degrees) => (degrees * Math.PI) / 180);
    const level = Math.cos(elevation);
    const forward = [level * Math.cos(azimuth), level * Math.sin(azimuth), Math.sin(elevation)];
    return { eye: plus(target, forward, -this.distance), forward, distance: this.distance };
  }

  /** The listeners of a canvas. */
  listeners() {
    let last;
    return {
      pointerdown: (event) => {
        last = event;
        event.currentTarget.setPointerCapture(event.pointerId);
      },
      pointermove: (event) => {
        if (!event.currentTarget.hasPointerCapture(event.pointerId)) return;
        const [right, down] = [event.clientX - last.clientX, event.clientY - last.clientY];
        last = event;
        this.move(-DEGREES_PER_PIXEL * right, -DEGREES_PER_PIXEL * down, 1);
      },
      // The wheel scrolls the page until the scene has been clicked.
      wheel: (event) => {
        if (document.activeElement !== event.currentTarget && !event.ctrlKey) return;
        event.preventDefault();
        this.move(0, 0, Math.exp(clamped(event.deltaY / 500, -0.3, 0.3)));
      },
      keydown: (event) => {
        const isKnown = event.key in KEY_TURNS || event.key in KEY_ZOOMS;
        if (!isKnown || event.altKey || event.ctrlKey || event.metaKey) return;
        event.preventDefault();
        this.move(...(KEY_TURNS[event.key] ?? [0, 0]), KEY_ZOOMS[event.key] ?? 1);
      },
    };
  }
}
