// Gives each case a player, with the baseline's run beside the policy's where there is one.

function showCase(root, recordings, timed) {
  const player = new Player(recordings, timed);
  const sides = [...player.screens].map(([role, screen]) =>
    element("div", { class: "side" }, recordings.length > 1 && element("b", { class: role }, role), screen.node),
  );
  root.append(element("div", { class: "sides" }, sides), player.node);
}
