// One table shows at a time, and the address says which.
const boards = JSON.parse(document.getElementById("data").textContent);
const current = () => boards.find((board) => location.hash === `#table-${board.number}`) ?? boards[0];
const part = (name) => document.querySelector(`[data-table="${current().number}"] .${name}`);

function show() {
  const { number } = current();
  for (const node of document.querySelectorAll("article")) node.hidden = Number(node.dataset.table) !== number;
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === `#table-${number}`);
  drawCharts(current(), part("charts"));
  // The traces follow this script, so the tables show while they load.
  if (document.readyState !== "loading" && !part("viewer").hasChildNodes()) drawViewer(current(), part("viewer"));
}
addEventListener("hashchange", show);
addEventListener("DOMContentLoaded", show);
addEventListener("resize", () => drawCharts(current(), part("charts")));
show();
