// Vectors and matrices. A matrix is 4 by 4, column after column, as WebGL takes it.

function plus(a, b, factor = 1) {
  return a.map((value, i) => value + factor * b[i]);
}

function dot(a, b) {
  return a.reduce((sum, value, i) => sum + value * b[i], 0);
}

function cross([ax, ay, az], [bx, by, bz]) {
  return [ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx];
}

function unit(vector) {
  const length = Math.hypot(...vector);
  return vector.map((value) => value / length);
}

function product(a, b) {
  const result = new Array(16).fill(0);
  for (let column = 0; column < 4; column++) {
    for (let row = 0; row < 4; row++) {
      for (let k = 0; k < 4; k++) result[4 * column + row] += a[4 * k + row] * b[4 * column + k];
    }
  }
  return result;
}

function transformed(matrix, [x, y, z]) {
  return [0, 1, 2].map((i) => matrix[i] * x + matrix[4 + i] * y + matrix[8 + i] * z + matrix[12 + i]);
}

/** The matrix with these three axes and this origin. */
function frameMatrix(axes, origin, scale = [1, 1, 1]) {
  return [...axes.flatMap((axis, i) => [...axis.map((value) => value * scale[i]), 0]), ...origin, 1];
}

/** A pose is a position, and then a quaternion with w first. */
function poseMatrix([px, py, pz, w, x, y, z], scale) {
  const axes = [
    [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)],
    [2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)],
    [2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)],
  ];
  return frameMatrix(axes, [px, py, pz], scale);
}

/** Three axes, of which the last points along `direction`. */
function axesAlong(direction) {
  const across = unit(cross(Math.abs(direction[2]) < 0.9 ? [0, 0, 1] : [1, 0, 0], direction));
  return [across, cross(direction, across), direction];
}

/** From the world to the screen, for a camera at `eye` that looks along `forward`, with z up. */
function cameraMatrix({ eye, forward, distance }, aspect) {
  const right = unit(cross(forward, [0, 0, 1]));
  const rows = [right, cross(right, forward), forward];
  const view = frameMatrix(
    [0, 1, 2].map((i) => rows.map((row) => row[i])),
    rows.map((row) => -dot(row, eye)),
  );
  const [near, far] = [distance / 20, distance * 50];
  // The shorter side of the screen spans 45 degrees.
  const zoom = Math.min(1, aspect) / Math.tan(Math.PI / 8);
  const lens = [
    [zoom / aspect, 0, 0, 0],
    [0, zoom, 0, 0],
    [0, 0, (far + near) / (far - near), 1],
    [0, 0, (-2 * far * near) / (far - near), 0],
  ];
  return product(lens.flat(), view);
}
