// Draws the rollout over the text, over the picture, or along the sound.
const rolloutPanel = new TextPanel(byId("rollout-text"));

function drawAlongSound(shares) {
  const { rate, loudness } = data.sound;
  const heard = shares.slice(0, loudness.length);
  const top = Math.max(...heard) || 1;
  const canvas = Object.assign(byId("rollout-sound").firstChild, { width: 1500, height: 300 });
  const context = canvas.getContext("2d");
  const step = canvas.width / heard.length;
  context.fillStyle = "#d8dce3";
  heard.forEach((_, frame) => context.fillRect(frame * step, canvas.height, Math.ceil(step), -loudness[frame] * canvas.height));
  Object.assign(context, { strokeStyle: "#0072b2", lineWidth: 3, lineJoin: "round" });
  heard.forEach((share, frame) => context.lineTo((frame + 0.5) * step, canvas.height - 2 - ((canvas.height - 4) * share) / top));
  context.stroke();
  const seconds = heard.length / rate;
  const interval = [0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120].find((length) => seconds / length <= 6) ?? seconds;
  const times = Array.from({ length: Math.floor(seconds / interval) + 1 }, (_, i) => +(i * interval).toFixed(1));
  setTicks(byId("rollout-sound").lastChild, times.map((time) => [time / seconds, `${time} s`]));
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const padding = shares.length > heard.length ? ` ${Math.round(100 - (100 * sum(heard)) / sum(shares))}% falls on the silence that pads the sound.` : "";
  byId("rollout-note").textContent = `Grey is loudness. The peak is ${format(top)}, at ${(heard.indexOf(top) / rate).toFixed(2)} s.${padding}`;
}

function showRollout(hiddenKey) {
  const { position, queryText, keyText } = data.rollout;
  const shares = data.rollout.shares.map((share, key) => (key === hiddenKey ? 0 : share));
  byId("rollout-title").textContent = `What reaches “${tokenOf(queryText, position)}” (${position})`;
  byId("rollout-text").hidden = Boolean(data.sound);
  byId("rollout-sound").hidden = !data.sound;
  if (data.sound) {
    drawAlongSound(shares);
  } else {
    rolloutPanel.show(keyText, shares.length);
    rolloutPanel.shade(new Map(shares.entries()), null);
  }
}
