// Draws solids with WebGL. A browser allows only a few contexts, so all of the page's screens share one.

const VERTEX_SHADER = `#version 300 es
uniform mat4 camera, placement;
layout(location = 0) in vec3 point;
layout(location = 1) in vec3 normal;
out vec3 place, facing;
out vec2 onPlane;
void main() {
  vec4 placed = placement * vec4(point, 1);
  vec3 scale = vec3(length(placement[0].xyz), length(placement[1].xyz), length(placement[2].xyz));
  place = placed.xyz;
  facing = mat3(placement) * (normal / (scale * scale + 1e-12));
  onPlane = point.xy * scale.xy;
  gl_Position = camera * placed;
}`;

const FRAGMENT_SHADER = `#version 300 es
precision highp float;
uniform vec4 rgba;
uniform vec3 eye;
uniform float tile, fade;
in vec3 place, facing;
in vec2 onPlane;
out vec4 pixel;
void main() {
  vec3 toEye = normalize(eye - place);
  vec3 normal = normalize(facing == vec3(0) ? cross(dFdx(place), dFdy(place)) : facing);
  normal = faceforward(normal, -toEye, normal);
  float light = 0.4 + 0.35 * dot(normal, toEye) + 0.4 * max(0.0, dot(normal, vec3(0.3, -0.2, 0.93)));
  vec3 colour = rgba.rgb * light;
  float alpha = rgba.a;
  if (tile > 0.0) {
    vec2 cell = floor(onPlane / tile);
    colour = mix(rgba.rgb, vec3(0.6), 0.3) + 0.05 * (2.0 * mod(cell.x + cell.y, 2.0) - 1.0);
    alpha *= 1.0 - smoothstep(0.3 * fade, fade, distance(eye, place));
  }
  pixel = vec4(min(colour, 1.0) * alpha, alpha);
}`;

const SHADOW_RGBA = [0, 0, 0, 0.25];
const FADE_DISTANCES = 6;

class Painter {
  /** The page's one painter, or null where there is no WebGL. */
  static get shared() {
    if (Painter.made === undefined) {
      const gl = document.createElement("canvas").getContext("webgl2", { stencil: true });
      Painter.made = gl && new Painter(gl);
    }
    return Painter.made;
  }

  constructor(gl) {
    this.gl = gl;
    this.prepare();
    gl.canvas.addEventListener("webglcontextlost", (event) => event.preventDefault());
    gl.canvas.addEventListener("webglcontextrestored", () => this.prepare());
  }

  prepare() {
    const { gl } = this;
    this.forms = new Map();
    const program = gl.createProgram();
    for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
      const shader = gl.createShader(kind);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    }
    gl.linkProgram(program);
    gl.useProgram(program);
    const names = ["camera", "placement", "rgba", "eye", "tile", "fade"];
    this.uniforms = Object.fromEntries(names.map((name) => [name, gl.getUniformLocation(program, name)]));
    gl.enable(gl.DEPTH_TEST);
    gl.enable(gl.BLEND);
    gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
  }

  /** Paints solids, each { form, matrix, rgba }, on a 2D canvas. `tile` is the size of the floor's squares. */
  paint(canvas, solids, camera, tile) {
    const { gl, uniforms } = this;
    const { width, height } = canvas;
    if (gl.canvas.width !== width || gl.canvas.height !== height) Object.assign(gl.canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.depthMask(true);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT | gl.STENCIL_BUFFER_BIT);
    gl.uniformMatrix4fv(uniforms.camera, false, cameraMatrix(camera, width / height));
    gl.uniform3fv(uniforms.eye, camera.eye);
    gl.uniform1f(uniforms.fade, FADE_DISTANCES * camera.distance);

    // A plane is seen only from its front, as in MuJoCo.
    const facesCamera = ({ matrix }) => dot(matrix.slice(8, 11), plus(camera.eye, matrix.slice(12, 15), -1)) > 0;
    const planes = solids.filter((solid) => solid.form === "plane" && facesCamera(solid));
    const others = solids.filter(({ form }) => form !== "plane");
    const opaque = others.filter(({ rgba }) => rgba[3] >= 1);
    gl.uniform1f(uniforms.tile, tile);
    this.drawPlanes(planes);
    gl.uniform1f(uniforms.tile, 0);
    const floor = planes.find(({ matrix }) => matrix[10] > 0.9999);
    if (floor) this.drawShadows(opaque, floor.matrix[14]);
    for (const solid of opaque) this.draw(solid);
    gl.depthMask(false);
    for (const solid of others) if (solid.rgba[3] < 1) this.draw(solid);

    const context = canvas.getContext("2d");
    context.clearRect(0, 0, width, height);
    context.drawImage(gl.canvas, 0, 0);
  }

  /** The stencil marks where a shadow may fall. */
  drawPlanes(planes) {
    const { gl } = this;
    gl.enable(gl.STENCIL_TEST);
    gl.stencilFunc(gl.ALWAYS, 1, 1);
    gl.stencilOp(gl.KEEP, gl.KEEP, gl.REPLACE);
    // What lies flat on a plane must show.
    gl.enable(gl.POLYGON_OFFSET_FILL);
    gl.polygonOffset(1, 2);
    for (const plane of planes) this.draw(plane);
    gl.disable(gl.POLYGON_OFFSET_FILL);
    gl.disable(gl.STENCIL_TEST);
  }

  /** Shadows fall straight down, so they show how far above the floor things are. */
  drawShadows(solids, height) {
    const { gl } = this;
    const flatten = frameMatrix([[1, 0, 0], [0, 1, 0], [0, 0, 0]], [0, 0, height]);
    gl.disable(gl.DEPTH_TEST);
    gl.enable(gl.STENCIL_TEST);
    gl.stencilFunc(gl.EQUAL, 1, 1);
    gl.stencilOp(gl.KEEP, gl.KEEP, gl.ZERO);
    for (const { form, matrix } of solids) {
      if (matrix[14] >= height) this.draw({ form, matrix: product(flatten, matrix), rgba: SHADOW_RGBA });
    }
    gl.disable(gl.STENCIL_TEST);
    gl.enable(gl.DEPTH_TEST);
  }

  draw({ form, matrix, rgba }) {
    const { gl, uniforms } = this;
    if (!this.forms.has(form)) this.forms.set(form, this.upload(formNamed(form)));
    const { array, count } = this.forms.get(form);
    gl.bindVertexArray(array);
    gl.uniformMatrix4fv(uniforms.placement, false, matrix);
    gl.uniform4fv(uniforms.rgba, rgba);
    gl.drawElements(gl.TRIANGLES, count, gl.UNSIGNED_SHORT, 0);
  }

  upload({ points, normals, triangles }) {
    const { gl } = this;
    const array = gl.createVertexArray();
    gl.bindVertexArray(array);
    [points, normals ?? new Float32Array(points.length)].forEach((values, location) => {
      gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
      gl.bufferData(gl.ARRAY_BUFFER, new Float32Array(values), gl.STATIC_DRAW);
      gl.enableVertexAttribArray(location);
      gl.vertexAttribPointer(location, 3, gl.FLOAT, false, 0, 0);
    });
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, new Uint16Array(triangles), gl.STATIC_DRAW);
    return { array, count: triangles.length };
  }
}
