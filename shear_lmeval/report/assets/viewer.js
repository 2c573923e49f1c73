// Two rows' traces of one problem, side by side. A step is [offset, token, c, α]; offsets count code points.
const TILES = 240; // problems listed at once
const KINDS = { fixed: "Fixed", broken: "Broken", solved: "Both right", level: "Neither fixed nor broken" };
const ENDINGS = { length: "cut off by the budget", context: "cut off by the context" };

async function unpack(node) {
  const bytes = Uint8Array.from(atob(node.textContent), (sign) => sign.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

function gauge([, token, c, alpha]) {
  const signed = alpha ? (alpha > 0 ? "+" : "−") + +Math.abs(alpha).toPrecision(3) : "0";
  const bar = el("i", { style: `--c:${100 * c}%` });
  return el("div", { class: "gauge", title: `Token ${token}` }, bar, `c ${c?.toFixed(3) ?? "–"}\nα ${signed}`);
}

// Each cut's answer. Answers that are written alike share a colour, the commonest first.
function ballots(vote) {
  const votes = new Map();
  for (const answer of vote.answers) if (answer !== null) votes.set(answer, (votes.get(answer) ?? 0) + 1);
  const ranked = [...votes.keys()].sort((a, b) => votes.get(b) - votes.get(a));
  return vote.answers.map((answer, i) => {
    const weight = vote.weights[i], rank = ranked.indexOf(answer), name = `${vote.cuts.length ? "Cut" : "Sample"} ${i + 1}`;
    const title = weight === null ? `${name}: not needed` : `${name}: ${answer ?? "no answer"}, weight ${+weight.toFixed(3)}, ${count(vote.tokens[i])} tokens`;
    const style = `color:${rank >= 0 && rank < 6 ? colour(rank) : "var(--soft)"}`;
    return el("span", { class: weight === null ? "ballot idle" : "ballot", title, style }, weight === null ? "not run" : (answer ?? "no answer"));
  });
}

// The text in blocks, one for each step or else paragraph. Blocks that end before `parting` are folded away.
function traceView(trace, signs, parting, vote) {
  const placed = trace.steps.length > 0 && trace.steps.every((step) => step[0] !== null);
  const starts = new Map([[0, null]]);
  if (placed) for (const step of trace.steps) starts.set(Math.min(step[0], signs.length), step);
  else signs.forEach((sign, i) => sign !== "\n" && signs[i - 1] === "\n" && signs[i - 2] === "\n" && starts.set(i, null));
  const chips = vote ? ballots(vote) : [], cuts = vote?.cuts ?? [], edges = [...starts.keys(), signs.length];

  const blocks = [...starts].map(([start, step], i) => {
    const end = edges[i + 1], inside = (at) => at > start && at <= end;
    const stops = [...new Set([start, ...[parting, ...cuts].filter(inside), end])].sort((a, b) => a - b);
    const pieces = stops.slice(1).map((to, j) => {
      const from = stops[j], whole = signs.slice(from, to).join(""), text = to === end ? whole.trimEnd() : whole;
      const [, word, rest] = from === parting && parting ? text.match(/^(\s*\S*)([^]*)$/) : [0, "", text];
      const span = el("span", { class: to <= parting ? "shared" : "own" }, word && el("mark", {}, word), rest);
      return [span, chips.filter((_, k) => cuts[k] === to)];
    });
    const node = el("div", { class: "step" }, placed && (step ? gauge(step) : el("div", {})), el("div", { class: "text" }, pieces));
    return { node, before: end < parting };
  });
  const nodes = (before) => blocks.filter((block) => block.before === before).map((block) => block.node);
  const fold = (summary, children) => children.length > 0 && el("details", {}, el("summary", {}, summary), children);
  return el(
    "div",
    { class: placed ? "trace" : "trace plain" },
    fold("Steps, by token", placed ? [] : trace.steps.map((step) => el("div", { class: "step" }, `Token ${step[1]}`, gauge(step)))),
    fold("The opening that both share", nodes(true)),
    nodes(false),
  );
}

function verdict(sample, share) {
  const judged = share && (sample.score === 0 || sample.score === 1), name = sample.score ? "right" : "wrong";
  const facts = [
    sample.answer === null ? "no answer" : sample.answer?.length <= 80 && `${sample.vote ? "the vote chose" : "answered"} ${sample.answer}`,
    sample.tokens !== undefined && `${count(sample.vote?.total_tokens ?? sample.tokens)} tokens`,
    ENDINGS[sample.finish],
    sample.vote?.entropy != null && `entropy ${sample.vote.entropy.toFixed(2)} bits`,
  ];
  const score = judged ? el("span", { class: name }, sample.score ? "✓ Right" : "✗ Wrong") : sample.score?.toPrecision(3);
  return [score, el("span", { class: "small" }, facts.filter(Boolean).join(" · "))];
}

function drawViewer(board, holder) {
  const logged = [...board.rows.keys()].filter((i) => board.rows[i].scores);
  const packed = (place) => document.getElementById(`traces-${board.number}-${board.problems[place]}`);
  const places = [...board.problems.keys()].filter(packed);
  if (!places.length) return holder.replaceChildren();
  const left = logged.includes(board.baseline) ? board.baseline : logged[0];
  const sides = [left, logged.find((i) => i !== left) ?? left].map((row) => ({ row, sample: 0, winner: false }));
  const kind = (place) => {
    const [a, b] = sides.map((side) => board.rows[side.row].scores[place]);
    return a === b ? (board.share && a === 1 ? "solved" : "level") : (b - a) * board.sign > 0 ? "fixed" : "broken";
  };
  let filter = "all", place = places.find((i) => ["fixed", "broken"].includes(kind(i))) ?? places[0], latest = 0;
  if (logged.length === 1) sides[1].sample = 1;

  // `change` makes a handler that applies a choice and draws again, with the focus where it was.
  const change = (apply) => async (value) => {
    const focused = document.activeElement.getAttribute("aria-label");
    apply(value);
    await draw();
    [...holder.querySelectorAll("[aria-label]")].find((node) => node.getAttribute("aria-label") === focused)?.focus({ preventScroll: true });
  };

  function chooser() {
    const listed = places.filter((i) => filter === "all" || kind(i) === filter);
    if (listed.length && !listed.includes(place)) place = listed[0];
    const at = listed.indexOf(place), first = Math.floor(Math.max(at, 0) / TILES) * TILES;
    const kinds = Object.entries(KINDS).map(([name, label]) => [name, `${label} (${count(places.filter((i) => kind(i) === name).length)})`]);
    const move = (label, by) =>
      el("button", { "aria-label": label, click: change(() => (place = listed.at((at + by) % listed.length) ?? place)) }, label);
    const jump = change((id) => {
      const found = places.find((i) => board.problems[i] === Number(id));
      if (found !== undefined) [place, filter] = [found, "all"];
    });
    const tile = (i) => {
      const name = `Problem ${board.problems[i]}: ${KINDS[kind(i)].toLowerCase()}`;
      return el("button", { class: kind(i), title: name, "aria-label": name, "aria-current": i === place, click: change(() => (place = i)) });
    };
    return [
      el(
        "div",
        { class: "controls" },
        menu("Problems", [["all", `All problems (${count(places.length)})`], ...kinds], filter, change((name) => (filter = name))),
        move("Previous", -1),
        el("input", { type: "number", min: 0, value: board.problems[place], "aria-label": "Problem", change: (event) => jump(event.target.value) }),
        move("Next", 1),
        key([["var(--right)", "fixed"], ["var(--wrong)", "broken"], ["color-mix(in srgb, var(--right) 28%, var(--card))", "both right"]]),
      ),
      el("div", { class: "tiles" }, listed.slice(first, first + TILES).map(tile)),
    ];
  }

  function sideView(side, name, { samples, sample, trace, signs }, parting) {
    const vote = sample.vote, choose = (label, field, options, read) =>
      menu(`${name} ${label}`, options, String(side[field]), change((value) => (side[field] = read(value))));
    const mark = (one) => (one.score === 1 ? " ✓" : one.score === 0 ? " ✗" : "");
    return el(
      "div",
      { class: "side" },
      el(
        "div",
        { class: "controls" },
        choose("method", "row", logged.map((i) => [i, board.rows[i].label]), Number),
        samples.length > 1 && choose("sample", "sample", samples.map((one, i) => [i, `Sample ${i + 1}${mark(one)}`]), Number),
        vote && sample.text !== null && choose("text", "winner", [[false, "First trace"], [true, "Winning completion"]], JSON.parse),
        verdict(sample, board.share),
      ),
      el(
        "div",
        {},
        vote && [el("p", { class: "small" }, `Answers by ${vote.cuts.length ? "cut" : "sample"}`), el("div", { class: "ballots" }, ballots(vote))],
        trace.steps.length > 0 && stepChart(trace),
      ),
      traceView(trace, signs, parting, trace === vote?.first ? vote : null),
    );
  }

  async function draw() {
    const controls = chooser(), turn = ++latest, problem = await unpack(packed(place));
    if (turn !== latest) return;
    const shown = sides.map((side) => {
      const samples = problem.rows[side.row], sample = samples[(side.sample = Math.min(side.sample, samples.length - 1))];
      const trace = sample.vote && !(side.winner && sample.text !== null) ? sample.vote.first : sample;
      return { samples, sample, trace, signs: Array.from(trace.text) };
    });
    const [a, b] = shown.map((one) => one.signs);
    let parting = 0;
    while (parting < a.length && a[parting] === b[parting]) parting++;
    const same = parting === a.length && parting === b.length;
    while (parting > 0 && /\S/.test(a[parting - 1])) parting--; // to the start of the word
    const where = same ? "The two traces are the same." : parting ? `The traces part after ${count(parting)} characters, at the marked word.` : "The traces differ from the start.";
    holder.replaceChildren(
      el(
        "section",
        { class: "card" },
        el("h2", {}, "Traces"),
        places.length < board.problems.length &&
          el("p", { class: "note" }, `To stay small, this page holds ${count(places.length)} of the ${count(board.problems.length)} problems, starting with those on which the methods differ most. --trace-mb raises the limit.`),
        controls,
        el("div", { class: "question" }, problem.question, el("div", { class: "small" }, `Answer: ${problem.target}`)),
        el("p", { class: "small parting" }, where),
        el("div", { class: "sides" }, sides.map((side, i) => sideView(side, i ? "Right" : "Left", shown[i], same ? 0 : parting))),
      ),
    );
  }
  draw();
}
