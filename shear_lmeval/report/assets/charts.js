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
function axes(width, xs, ys, xName, yName, height = 230) {
  const left = ys.length ? 48 : 18, right = width - 18, top = 10, bottom = height - 40;
  const scale = (values, from, to) => (v) => from + ((v - values[0]) / (values.at(-1) - values[0])) * (to - from);
  const x = scale(xs, left, right), y = scale(ys, bottom, top), middle = { "text-anchor": "middle" };
  const node = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": yName ? `${yName} against ${xName}` : xName },
    ys.map((v) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(v), y2: y(v) }),
      svg("text", { x: left - 7, y: y(v) + 4, "text-anchor": "end" }, v.toLocaleString("en")),
    ]),
    xs.map((v) => svg("text", { x: x(v), y: bottom + 17, ...middle }, v.toLocaleString("en"))),
    svg("text", { x: (left + right) / 2, y: height - 4, ...middle }, xName),
    svg("text", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)`, ...middle }, yName),
  );
  return { node, x, y, bottom };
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
  const taken = [];
  for (const { label, score, tokens, paint, rank } of points) {
    const [cx, cy] = [x(tokens), y(score * unit)], way = cx > width * 0.7 ? -1 : 1;
    let at = cx + 12 * way; // its number goes beside it, clear of the others
    while (taken.some(([tx, ty]) => Math.abs(tx - at) < 11 && Math.abs(ty - cy) < 12)) at += 11 * way;
    taken.push([at, cy]);
    const title = svg("title", {}, `${label}: ${(score * unit).toFixed(1)} with ${count(tokens)} tokens`);
    const digit = svg("text", { x: at, y: cy + 4, "text-anchor": "middle", style: `fill:${paint};font-weight:700` }, rank);
    node.append(svg("g", {}, title, svg("circle", { cx, cy, r: 5, fill: paint, stroke: "var(--card)" }), digit));
  }
  return [node, key(points.map((point) => [point.paint, `${point.rank}. ${point.label}`]))];
}

function gapChart(board, width) {
  const unit = board.share ? 100 : 1, rows = [...board.rows.entries()].filter(([, row]) => row.gap);
  const reach = largest(rows.flatMap(([, row]) => row.gap.map(Math.abs))) * unit, xs = ticks(-reach, reach, width / 70);
  const { node, x, bottom } = axes(width, xs, [], `${board.share ? "Points" : board.metric}, with the 95% interval`, "", Math.max(230, 45 + 34 * rows.length));
  node.append(svg("path", { d: `M${x(0)} 4V${bottom}`, stroke: "var(--soft)", "stroke-dasharray": "3 3" }));
  rows.forEach(([i, { label, score, gap }], place) => {
    const y = 8 + ((place + 0.7) * (bottom - 8)) / rows.length, centre = x((score - board.rows[board.baseline].score) * unit);
    node.append(
      svg("path", { d: `M${x(gap[0] * unit)} ${y}H${x(gap[1] * unit)}`, stroke: colour(i), "stroke-width": 2 }),
      svg("circle", { cx: centre, cy: y, r: 4.5, fill: colour(i) }),
      svg("text", { class: "label", x: centre, y: y - 10, "text-anchor": "middle" }, label),
    );
  });
  return node;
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
  const voters = board.rows.filter((row) => row.entropy.right.length + row.entropy.wrong.length);
  const entropies = (width) => {
    const plot = el("div", {}, entropyChart(voters[0], width)), options = voters.map((row, i) => [i, row.label]);
    const show = (i) => plot.replaceChildren(...entropyChart(voters[i], width));
    return [el("div", { class: "controls" }, menu("Vote", options, 0, show)), plot];
  };
  const charts = [
    board.rows.some((row) => row.gap) && [`Difference from ${board.rows[board.baseline].label}`, (width) => gapChart(board, width)],
    board.rows.some((row) => row.tokens !== null) && ["Score against tokens", (width) => costChart(board, width)],
    voters.length > 0 && ["Entropy of right and wrong answers", entropies],
  ].filter(Boolean);
  // The cards come first, as a chart is drawn at the width that it gets.
  const bodies = charts.map(() => el("div", {}));
  holder.replaceChildren(...charts.map(([title], i) => el("section", { class: "card" }, el("h2", {}, title), bodies[i])));
  charts.forEach(([, draw], i) => fill(bodies[i], {}, [draw(bodies[i].clientWidth)]));
}

// The probe's score as a line, over α as bars, along a trace.
function stepChart({ steps, tokens }) {
  const x = (token) => 2 + (token / Math.max(tokens, 1)) * 496, top = largest(steps.map((step) => Math.abs(step[3]))) || 1;
  const line = (d, paint, width) =>
    svg("path", { d, stroke: paint, "stroke-width": width, fill: "none", "stroke-linecap": "round", "vector-effect": "non-scaling-stroke" });
  const ceiling = Math.min(ticks(0, largest(steps.map((step) => step[2])), 2).at(-1), 1), thick = steps.length > 80 ? 1 : 4;
  const scores = steps.map(([, token, c]) => `${x(token)} ${36 - (32 * c) / ceiling}`);
  return [
    svg(
      "svg",
      { class: "steps", viewBox: "0 0 500 76", width: "100%", height: 76, preserveAspectRatio: "none", role: "img", "aria-label": "Probe score and α by token" },
      line("M0 4H500M0 36H500M0 58H500", "var(--line)", 1),
      line(`M${scores.join("L")}`, "var(--accent)", 1.5),
      line(scores.map((point) => `M${point}h0`).join(""), "var(--accent)", thick + 1),
      line(steps.map(([, token, , alpha]) => (alpha ? `M${x(token)} 58v${(-15 * alpha) / top}` : "")).join(""), "var(--c1)", thick),
    ),
    key([["var(--accent)", `probe score c, 0 to ${ceiling}`], ["var(--c1)", steps.some((step) => step[3]) ? `α, up to ±${+top.toPrecision(3)}` : "α is 0"]]),
  ];
}
