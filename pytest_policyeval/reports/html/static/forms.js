// The triangles of each form, which reaches from -1 to 1. Without normals, each triangle is shaded flat.

// An evaluation's article may have the same id.
const SCENES = JSON.parse(document.querySelector("script#scenes").textContent);
const SEGMENTS = 24;

function decoded(base64, ArrayType) {
  return new ArrayType(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer);
}

/** Turns a profile about the z axis. Each of its points is [radius, z, the normal's radius, the normal's z]. */
function turned(profile) {
  const [points, normals, triangles] = [[], [], []];
  profile.forEach(([radius, z, outward, upward], ring) => {
    for (let i = 0; i < SEGMENTS; i++) {
      const angle = (2 * Math.PI * i) / SEGMENTS;
      points.push(radius * Math.cos(angle), radius * Math.sin(angle), z);
      normals.push(outward * Math.cos(angle), outward * Math.sin(angle), upward);
      const [here, next] = [i, (i + 1) % SEGMENTS].map((place) => ring * SEGMENTS + place);
      if (ring > 0) triangles.push(here - SEGMENTS, next - SEGMENTS, next, here - SEGMENTS, next, here);
    }
  });
  return { points, normals, triangles };
}

function sphereProfile() {
  return Array.from({ length: SEGMENTS / 2 + 1 }, (_, i) => {
    const angle = (2 * Math.PI * i) / SEGMENTS;
    return [Math.sin(angle), -Math.cos(angle), Math.sin(angle), -Math.cos(angle)];
  });
}

function boxForm() {
  const corners = Array.from({ length: 8 }, (_, i) => [1, 2, 4].map((bit) => (i & bit ? 1 : -1)));
  const faces = [[0, 2, 3, 1], [4, 5, 7, 6], [0, 1, 5, 4], [2, 6, 7, 3], [0, 4, 6, 2], [1, 3, 7, 5]];
  return { points: corners.flat(), triangles: faces.flatMap(([a, b, c, d]) => [a, b, c, a, c, d]) };
}

const FORMS = {
  plane: () => ({ points: [-1, -1, 0, 1, -1, 0, 1, 1, 0, -1, 1, 0], triangles: [0, 1, 2, 0, 2, 3] }),
  box: boxForm,
  sphere: () => turned(sphereProfile()),
  cylinder: () => turned([[0, -1, 0, -1], [1, -1, 0, -1], [1, -1, 1, 0], [1, 1, 1, 0], [1, 1, 0, 1], [0, 1, 0, 1]]),
  cone: () => turned([[0, -1, 0, -1], [1, -1, 0, -1], [1, -1, 2, 1], [0, 1, 2, 1]]),
};

function formNamed(name) {
  if (name in FORMS) return FORMS[name]();
  const { points, triangles } = SCENES.meshes[name];
  return {
    points: Float32Array.from(decoded(points, Int16Array), (value) => value / 32767),
    triangles: decoded(triangles, Uint16Array),
  };
}
