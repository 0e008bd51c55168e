"use strict";
// Plotly parses markup in its labels, so it receives only numbers and robvib's own axis titles.
// Row names reach the legends through the template, and the tooltip through `textContent`.

const PLOT_CONFIG = { responsive: true, displayModeBar: false, showTips: false };

function readData(figure) {
  return JSON.parse(figure.querySelector("script").textContent);
}

function decodeArray(base64, ArrayType) {
  return new ArrayType(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
}

function formatNumber(value) {
  return String(Number(value.toPrecision(4)));
}

/** Draw `traces`, whose `meta` is the index of their checkbox, and connect legend and tooltip. */
async function drawPlot(figure, traces, layout) {
  const plot = figure.querySelector(".plot");
  const tooltip = figure.querySelector(".tooltip");
  const checkboxes = [...figure.querySelectorAll(".line input")];
  const showAll = figure.querySelector(".show-all input");

  function getVisibility() {
    const shownCount = checkboxes.filter((checkbox) => checkbox.checked).length;
    showAll.checked = shownCount === checkboxes.length;
    showAll.indeterminate = shownCount > 0 && !showAll.checked;
    // More bands than these would hide the lines.
    const hasBands = shownCount <= 4;
    return traces.map(({ meta, hoverinfo }) => checkboxes[meta].checked && (hasBands || hoverinfo !== "skip"));
  }

  getVisibility().forEach((isVisible, index) => (traces[index].visible = isVisible));
  await Plotly.newPlot(plot, traces, layout, PLOT_CONFIG);
  figure.addEventListener("change", ({ target }) => {
    if (target === showAll) checkboxes.forEach((checkbox) => (checkbox.checked = showAll.checked));
    if (target.type === "checkbox") Plotly.restyle(plot, { visible: getVisibility() });
  });

  function showTooltip({ points: [point] }) {
    const line = checkboxes[point.data.meta].closest(".line");
    const { xaxis, yaxis } = layout;
    const y = yaxis.hoverformat ? point.y.toFixed(2) : formatNumber(point.y);
    tooltip.children[0].textContent = line.textContent.trim();
    tooltip.children[1].textContent = `${yaxis.title.text}: ${y}`;
    tooltip.children[2].textContent = `${xaxis.title.text}: ${formatNumber(point.x)}${xaxis.ticksuffix}`;
    tooltip.hidden = false;
    const { x1, y0, y1 } = point.bbox;
    const left = Math.min(x1 + 10, plot.clientWidth - tooltip.offsetWidth);
    const top = y0 > tooltip.offsetHeight + 8 ? y0 - tooltip.offsetHeight - 8 : y1 + 8;
    tooltip.style.translate = `${left}px ${top}px`;
  }

  plot.on("plotly_hover", showTooltip);
  plot.on("plotly_unhover", () => (tooltip.hidden = true));
  // A tap gives a click without a hover.
  plot.on("plotly_click", showTooltip);
  addEventListener("touchstart", () => (tooltip.hidden = true));
  return plot;
}

/** As `parse_epsilon` in Python. NaN unless `text` is a number such as 0.3 or 8/255. */
function parseBudget(text) {
  const [numerator, denominator = 1, ...rest] = text.split("/");
  const eps = numerator.trim() && !rest.length ? numerator / denominator : NaN;
  return eps >= 0 && eps < Infinity ? Number(eps.toFixed(12)) : NaN;
}

/** The row's accuracy, interval and note at `eps`: the table's cell, or else the curve's step. */
function readWorstCase(row, eps) {
  const cell = row.cells.find((each) => Math.abs(each.eps - eps) < 1e-11);
  if (cell) return cell;
  let index = row.epsilons.findIndex((end) => end >= eps);
  if (index < 0 && row.is_exact) index = row.epsilons.length - 1;
  if (index < 0) return { value: "not measured", interval: "", note: "" };
  const [value, low, high] = row.estimates.map((percents) => percents[index].toFixed(2));
  return { value, interval: `${low} to ${high}`, note: row.notes[row.is_exact ? 0 : index] };
}

function buildCurveTraces(row, index, { scale, right }) {
  // An exact curve keeps its last accuracy at every larger budget.
  const isExtended = row.is_exact && row.epsilons.at(-1) < right;
  const x = [...row.epsilons, ...(isExtended ? [right] : [])].map((eps) => eps * scale);
  const [y, low, high] = row.estimates.map((each) => (isExtended ? [...each, each.at(-1)] : each));
  const line = { ...row.style.line, shape: "vh" };
  const edge = { x, meta: index, mode: "lines", line: { shape: "vh", width: 0 }, hoverinfo: "skip" };
  const band = { ...edge, y: high, fill: "tonexty", fillcolor: `${line.color}22` };
  return [{ ...edge, y: low }, band, { ...row.style, x, y, line, meta: index }];
}

function setUpExplorer(figure) {
  const data = readData(figure);
  const { rows, stops, scale, layout } = data;
  const [slider, field] = ["range", "text"].map((type) => figure.querySelector(`[type=${type}]`));
  const status = figure.querySelector(".status");
  const tableRows = figure.querySelectorAll(".readout tbody tr");
  let plot, budget;
  for (const row of rows) {
    row.epsilons = [...decodeArray(row.epsilons, Float64Array)];
    row.estimates = row.estimates.map((each) => Array.from(decodeArray(each, Uint16Array), (n) => n / 100));
  }

  function moveMarker() {
    if (plot) Plotly.relayout(plot, { "shapes[0].x0": budget * scale, "shapes[0].x1": budget * scale });
  }

  function findNearestStop(eps) {
    const gaps = stops.map((stop) => Math.abs(parseBudget(stop) - eps));
    return gaps.indexOf(Math.min(...gaps));
  }

  function setBudget(text) {
    const eps = parseBudget(text);
    rows.forEach((row, index) => {
      const reading = isNaN(eps) ? {} : readWorstCase(row, eps);
      const select = (selector) => tableRows[index].querySelector(selector);
      select(".value").textContent = reading.value;
      select(".value").classList.toggle("unreliable", Boolean(reading.is_unreliable));
      select(".interval").textContent = reading.interval;
      select(".remark").textContent = reading.note;
    });
    field.ariaInvalid = String(isNaN(eps));
    status.textContent = isNaN(eps) ? "Enter a budget such as 0.1 or 8/255." : "";
    if (isNaN(eps)) return;
    budget = eps;
    slider.value = findNearestStop(eps);
    slider.ariaValueText = text;
    moveMarker();
  }

  field.addEventListener("input", () => setBudget(field.value));
  slider.addEventListener("input", () => setBudget((field.value = stops[slider.value])));
  setBudget(field.value);
  return async () => {
    plot = await drawPlot(figure, rows.flatMap((row, i) => buildCurveTraces(row, i, data)), layout);
    plot.on("plotly_click", ({ points: [{ x }] }) => setBudget((field.value = stops[findNearestStop(x / scale)])));
    moveMarker();
  };
}

// Drawing every plot at once would freeze a long page, so each waits for its own task.
const drawTasks = [...document.querySelectorAll(".explorer")].map(setUpExplorer);
for (const figure of document.querySelectorAll(".line-plot")) {
  const { traces, layout } = readData(figure);
  drawTasks.push(() => drawPlot(figure, traces, layout));
}
(async () => {
  for (const draw of drawTasks) await new Promise((resolve) => setTimeout(resolve)).then(draw);
  document.body.dataset.state = "ready";
})();
