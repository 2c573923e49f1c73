// Text reaches the page only as text nodes and attributes, through `el` and `svg`.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child || child === 0) node.append(child);
  return node;
}
const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const colour = (i) => `var(--c${i % 6})`;
const count = (n) => Math.round(n).toLocaleString("en");
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const key = (entries) =>
  el("div", { class: "key" }, entries.map(([paint, name]) => el("span", {}, el("i", { style: `background:${paint}` }), name)));

function menu(label, options, chosen, change) {
  const entries = options.map(([value, name]) => el("option", { value }, name));
  const node = el("select", { "aria-label": label, change: () => change(node.value) }, entries);
  node.value = chosen;
  return node;
}

// Round values that cover a range.
function ticks(low, high, about) {
  const rough = (high - low || 1) / about, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((multiple) => multiple * power >= rough) * power;
  const first = Math.floor(low / step + 1e-9), last = Math.max(Math.ceil(high / step - 1e-9), first + 1);
  return Array.from({ length: last - first + 1 }, (_, i) => +((first + i) * step).toPrecision(10));
}

// Axes and a grid, with the scales that place a value on them.
function axes(width, xs, ys, xName, yName) {
  const height = 230, left = 48, right = width - 18, top = 10, bottom = height - 40;
  const scale = (values, from, to) => (v) => from + ((v - values[0]) / (values.at(-1) - values[0])) * (to - from);
  const x = scale(xs, left, right), y = scale(ys, bottom, top), middle = { "text-anchor": "middle" };
  const node = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": `${yName} against ${xName}` },
    ys.map((v) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(v), y2: y(v) }),
      svg("text", { x: left - 7, y: y(v) + 4, "text-anchor": "end" }, v.toLocaleString("en")),
    ]),
    xs.map((v) => svg("text", { x: x(v), y: bottom + 17, ...middle }, v.toLocaleString("en"))),
    svg("text", { x: (left + right) / 2, y: height - 4, ...middle }, xName),
    svg("text", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)`, ...middle }, yName),
  );
  return { node, x, y };
}

function costChart(board, width) {
  const unit = board.share ? 100 : 1;
  const points = board.rows
    .map((row, i) => ({ ...row, paint: colour(i), rank: i + 1, range: (row.interval ?? [row.score, row.score]).map((v) => v * unit) }))
    .filter((row) => row.tokens !== null);
  const ends = points.flatMap((point) => point.range);
  const xs = ticks(0, largest(points.map((point) => point.tokens)) * 1.03, width / 90);
  const ys = ticks(Math.min(...ends), Math.max(...ends), 5);
  const { node, x, y } = axes(width, xs, ys, "Mean tokens for one answer", board.metric + (board.share ? " (%)" : ""));
  for (const { tokens, range, paint } of points) {
    node.append(svg("path", { d: `M${x(tokens)} ${y(range[0])}V${y(range[1])}`, stroke: paint, "stroke-width": 2, opacity: 0.45 }));
  }
  for (const { label, score, tokens, paint, rank } of points.toReversed()) {
    const title = svg("title", {}, `${label}: ${(score * unit).toFixed(1)} with ${count(tokens)} tokens`);
    const digit = { y: 3.5, "text-anchor": "middle", style: "fill:var(--card);font-size:10px;font-weight:700" };
    const dot = svg("circle", { r: 8, fill: paint, stroke: "var(--card)" });
    node.append(svg("g", { transform: `translate(${x(tokens)} ${y(score * unit)})` }, title, dot, svg("text", digit, rank)));
  }
  return [node, key(points.map((point) => [point.paint, `${point.rank}. ${point.label}`]))];
}

function entropyChart(row, width) {
  const xs = ticks(0, Math.max(1, largest([...row.entropy.right, ...row.entropy.wrong])), width / 90);
  const bins = 2 * (xs.length - 1), size = xs.at(-1) / bins;
  const series = ["right", "wrong"].map((name) => {
    const values = row.entropy[name], shares = Array(bins).fill(0);
    for (const bits of values) shares[Math.min(Math.floor(bits / size), bins - 1)] += 100 / values.length;
    const mean = values.length ? `, mean ${(values.reduce((a, b) => a + b) / values.length).toFixed(2)} bits` : "";
    return { shares, paint: `var(--${name})`, label: `${count(values.length)} ${name}${mean}` };
  });
  const ys = ticks(0, largest(series.flatMap((one) => one.shares)), 5);
  const { node, x, y } = axes(width, xs, ys, "Entropy of a vote's answers (bits)", "Share of each kind (%)");
  const bar = (x(size) - x(0)) * 0.42;
  series.forEach(({ shares, paint }, side) =>
    shares.forEach((share, i) => {
      const box = { x: x((i + 0.08) * size) + side * bar, y: y(share), width: bar, height: y(0) - y(share) };
      node.append(svg("rect", { ...box, fill: paint }));
    }),
  );
  return [node, key(series.map((one) => [one.paint, one.label]))];
}

function drawCharts(board, holder) {
  holder.replaceChildren();
  const card = (title) => {
    const body = el("div", {});
    holder.append(el("section", { class: "card" }, el("h2", {}, title), body));
    return body;
  };
  const cost = board.rows.some((row) => row.tokens !== null) && card("Score against tokens");
  const entropy = board.rows.some((row) => row.votes) && card("Entropy of right and wrong answers");
  if (cost) fill(cost, {}, [el("p", { class: "caption" }, "Bars are 95% intervals."), costChart(board, cost.clientWidth)]);
  if (!entropy) return;
  const voters = board.rows.filter((row) => row.entropy.right.length + row.entropy.wrong.length);
  const plot = el("div", {}), show = (i) => plot.replaceChildren(...entropyChart(voters[i], entropy.clientWidth));
  if (!voters.length) {
    entropy.append(el("p", { class: "caption" }, "Entropy needs every completion, in a task's samples: vote with vote_stop=all."));
    return;
  }
  entropy.append(el("div", { class: "controls" }, menu("Vote", voters.map((row, i) => [i, row.label]), 0, show)), plot);
  show(0);
}

// The probe's score as a line, over α as bars, along a trace.
function stepChart({ steps, tokens }) {
  const x = (token) => 2 + (token / Math.max(tokens, 1)) * 496, top = largest(steps.map((step) => Math.abs(step[3]))) || 1;
  const line = (d, paint, width) =>
    svg("path", { d, stroke: paint, "stroke-width": width, fill: "none", "stroke-linecap": "round", "vector-effect": "non-scaling-stroke" });
  const thick = steps.length > 80 ? 1 : 4, scores = steps.map(([, token, c]) => `${x(token)} ${36 - 32 * c}`);
  return [
    svg(
      "svg",
      { class: "steps", viewBox: "0 0 500 76", width: "100%", height: 76, preserveAspectRatio: "none", role: "img", "aria-label": "Probe score and α by token" },
      line("M0 4H500M0 36H500M0 58H500", "var(--line)", 1),
      line(`M${scores.join("L")}`, "var(--accent)", 1.5),
      line(scores.map((point) => `M${point}h0`).join(""), "var(--accent)", thick + 1),
      line(steps.map(([, token, , alpha]) => (alpha ? `M${x(token)} 58v${(-15 * alpha) / top}` : "")).join(""), "var(--c1)", thick),
    ),
    key([["var(--accent)", "probe score c, 0 to 1"], ["var(--c1)", steps.some((step) => step[3]) ? `α, up to ±${+top.toPrecision(3)}` : "α is 0"]]),
  ];
}
