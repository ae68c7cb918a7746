// One side's 3D scene: which solids there are at a step, and where.

const POSE_LENGTH = 7;
const ARROW_RGBA = [1, 0.25, 0.1, 1];
const GHOST_RGBA = [1, 0.65, 0.15, 0.3];
// An arrow's length, as a share of the camera's first distance.
const ARROW_LENGTH = 0.4;

class Scene {
  constructor(data) {
    this.data = data;
    this.shapes = SCENES.models[data.model];
  }

  /** The position among the stored poses of the last one that is not after `step`. */
  sampleAt(step) {
    return Math.max(0, latest(this.data.steps, step));
  }

  /** Each body's matrix. */
  bodiesAt(step) {
    const { start, moving, poses } = this.data;
    this.poses ??= decoded(poses, Float32Array);
    const placed = [...start];
    const first = this.sampleAt(step) * moving.length;
    moving.forEach((body, i) => {
      placed[body] = this.poses.subarray((first + i) * POSE_LENGTH, (first + i + 1) * POSE_LENGTH);
    });
    return placed.map((pose) => poseMatrix(pose));
  }

  /** The mean position of the bodies that the camera follows. */
  centreAt(step) {
    const bodies = this.bodiesAt(step);
    const { followed } = this.data.view;
    return followed.reduce((sum, body) => plus(sum, bodies[body].slice(12, 15), 1 / followed.length), [0, 0, 0]);
  }

  solidsAt(step) {
    const bodies = this.bodiesAt(step);
    const solids = this.shapes.map(({ body, form, scale, pose, rgba }) => {
      return { body, form, rgba, matrix: product(bodies[body], poseMatrix(pose, scale)) };
    });
    return [...solids, ...this.arrowsAt(step).flatMap((arrow) => this.arrowSolids(arrow, bodies))];
  }

  /** What can move, in one translucent colour. */
  ghostAt(step) {
    const moving = new Set([...this.data.moving, ...this.data.view.followed]);
    const solids = this.solidsAt(step).filter(({ body, form }) => moving.has(body) && form !== "plane");
    return solids.map((solid) => ({ ...solid, rgba: GHOST_RGBA }));
  }

  /** The pushes that act before the next stored pose, so that a short one shows too. */
  arrowsAt(step) {
    const { steps, arrows } = this.data;
    const sample = this.sampleAt(step);
    return arrows.filter(({ start, end }) => start < (steps[sample + 1] ?? steps[sample]) && steps[sample] < end);
  }

  arrowSolids({ body, tail, direction }, bodies) {
    const length = ARROW_LENGTH * this.data.view.distance;
    const from = transformed(bodies[body], tail);
    const part = (form, middle, radius, halfLength) => {
      const scale = [radius, radius, halfLength].map((share) => share * length);
      const matrix = frameMatrix(axesAlong(direction), plus(from, direction, middle * length), scale);
      return { form, matrix, rgba: ARROW_RGBA };
    };
    return [part("cylinder", 0.4, 0.03, 0.4), part("cone", 0.9, 0.08, 0.1)];
  }
}
