// Keeps the charts and the selected network in sync with the URL fragment, which the controls update.
"use strict";

(() => {
  const RELOAD_INTERVAL_MS = 60_000;
  const COPIED_LABEL_MS = 2000;
  const PRINT_WIDTH_PX = 690;
  const PRINT_PLOT_HEIGHT_PX = 380; // as in page.css, whose print rules do not yet apply when the plot is redrawn
  const PLOTLY_CONFIG = { displayModeBar: false, doubleClickDelay: 400, showTips: false };
  const report = JSON.parse(document.getElementById("data").textContent);
  const getElement = (id) => document.getElementById(id);
  const queryAll = (selector) => [...document.querySelectorAll(selector)];
  const selection = getElement("selection");
  const paretoChart = getElement("pareto");
  // Each key is the name of a <select>. axis: a cost key; score: an index into score_axes; range: "front" or "all".
  const state = {};
  const selects = Object.fromEntries(queryAll(".controls select").map((select) => [select.name, select]));
  let zoom = null; // the ranges of both axes after a drag
  let isPrinting = false;

  function loadStateFromUrl() {
    const parameters = new URLSearchParams(location.hash.slice(1));
    const defaults = { axis: report.plot.default_axis, split: "validation", score: "0", range: "front" };
    defaults.network = report.default_key || selects.network?.options[0]?.value;
    for (const [name, defaultValue] of Object.entries(defaults)) {
      const isValid = [...(selects[name]?.options ?? [])].some((option) => option.value === parameters.get(name));
      state[name] = isValid ? parameters.get(name) : defaultValue;
    }
    zoom = null;
    renderPage();
  }

  // Redraws `chart` with `buildFigure(width)`, unless its width and `dependencies` are unchanged.
  function drawChart(chart, config, buildFigure, ...dependencies) {
    const width = isPrinting ? PRINT_WIDTH_PX : chart.clientWidth;
    const cacheKey = JSON.stringify([width, ...dependencies]);
    if (chart.dataset.cacheKey === cacheKey) return;
    chart.dataset.cacheKey = cacheKey;
    const { data, layout } = buildFigure(width);
    Plotly.react(chart, data, layout, { ...PLOTLY_CONFIG, ...config });
  }

  const getNetworkName = (key) => [...selects.network.options].find((option) => option.value === key).text;

  function renderTrial(section) {
    const { score_axes: scoreAxes, points } = report.plot;
    const [headers, rows] = report.trials[state.network];
    const point = points.find((candidate) => charts.getKey(candidate) === state.network);
    const scoreLines = point.scores.validation.flatMap((score, index) =>
      score ? [`${scoreAxes[index].name}: proxy score ${charts.formatEstimate(score)}`] : []);
    const lines = [...scoreLines, ...point.tooltip_lines.validation];
    const createRow = (cells, tag) => createElement("tr", "", ...cells.map((cell, index) => createElement(index ? tag : "th", "", cell)));
    section.querySelector("h2").textContent = getNetworkName(state.network);
    section.querySelector("ul").replaceChildren(...lines.map((line) => createElement("li", "", line)));
    section.querySelector("table").replaceChildren(
      createElement("thead", "", createRow(headers, "th")),
      createElement("tbody", "", ...rows.map((cells) => createRow(cells, "td"))),
    );
  }

  // Shows the costs of the selected `network`, and its export command unless it should not be deployed.
  function renderPicker(network) {
    const { command = "", hint = "", obstacle = "" } = network?.export ?? {};
    const exportBox = getElement("picker-export");
    getElement("brief").textContent = network?.brief ?? "A trial has no weights to export.";
    getElement("obstacle").textContent = obstacle;
    exportBox.hidden = !command || Boolean(obstacle);
    exportBox.querySelector("code").textContent = command;
    exportBox.querySelector(".note").textContent = hint;
  }

  function renderPage() {
    const network = report.networks[state.network];
    const section = state.network && getElement(network ? `network-${state.network}` : "trial");
    for (const child of selection.children) child.hidden = child !== section;
    for (const element of queryAll("[data-key]")) element.classList.toggle("selected", element.dataset.key === state.network);
    for (const [name, select] of Object.entries(selects)) select.value = state[name];
    if (paretoChart) {
      getElement("omissions").textContent = report.plot.omissions[state.axis][state.score];
      getElement("reset-zoom").hidden = !zoom;
      renderPicker(network);
      const height = isPrinting ? PRINT_PLOT_HEIGHT_PX : paretoChart.clientHeight;
      const buildFigure = (width) => charts.buildParetoFigure(report.plot, state, zoom, width, height);
      drawChart(paretoChart, { doubleClick: false }, buildFigure, state, zoom, height);
    }
    for (const chart of queryAll("#selection > :not([hidden]) .chart.layers")) {
      drawChart(chart, {}, (width) => charts.buildLayerFigure(network, width));
    }
    if (section && !network) renderTrial(section);
    drawTimelines();
  }

  function updateState(changes) {
    if (!changes.network) zoom = null;
    Object.assign(state, changes);
    history.replaceState(null, "", `#${new URLSearchParams(state)}`);
    queryAll(".copy").forEach(resetCopyButton);
    const coincident = getElement("coincident");
    coincident.hidden ||= !queryAll("#coincident [data-key]").some((button) => button.dataset.key === changes.network);
    renderPage();
  }

  // Selects the point under `pointer`. Points that coincide are listed as buttons, and each click selects the next.
  function selectPointAt(pointer) {
    const keys = charts.findPointsAt(paretoChart, pointer).map((point) => point.key);
    if (!keys.length) return;
    const coincident = getElement("coincident");
    const buttons = keys.map((key) => createElement("button", "choice", getNetworkName(key)));
    buttons.forEach((button, index) => (button.dataset.key = keys[index]));
    const wasListed = !coincident.hidden && keys.every((key) => queryAll("#coincident button").some((button) => button.dataset.key === key));
    coincident.replaceChildren("At this position: ", ...buttons);
    coincident.hidden = keys.length === 1;
    updateState({ network: keys[wasListed ? (keys.indexOf(state.network) + 1) % keys.length : 0] });
  }

  function showPointTooltip(pointer) {
    const [point, ...others] = charts.findPointsAt(paretoChart, pointer);
    updateTooltip(point && point.tooltip + (others.length ? `\n${others.length} more here: click again for the next` : ""), pointer);
  }

  function setZoom(ranges) {
    zoom = ranges;
    renderPage();
  }

  function resetCopyButton(button) {
    button.textContent = "Copy";
  }

  async function copyCommand({ target: button }) {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command); // the fallback if the browser denies clipboard access
    await navigator.clipboard.writeText(command.textContent);
    queryAll(".copy").forEach(resetCopyButton);
    button.textContent = "Copied";
    setTimeout(resetCopyButton, COPIED_LABEL_MS, button);
  }

  function setPrinting(value) {
    isPrinting = value;
    renderPage();
  }

  loadStateFromUrl();
  if (paretoChart) {
    paretoChart.addEventListener("mousemove", showPointTooltip);
    // Plotly dispatches a click of its own as well as the browser's, so only the first after each press counts.
    let isPressed = false;
    paretoChart.addEventListener("pointerdown", () => (isPressed = true), { capture: true });
    paretoChart.addEventListener("click", (event) => {
      if (isPressed) selectPointAt(event);
      isPressed = false;
    });
    // The ticks and the labels depend on the ranges, so a zoom redraws the figure.
    paretoChart.on("plotly_relayout", (changes) => {
      const { xaxis, yaxis } = paretoChart.layout;
      if (Object.keys(changes).some((key) => key.includes("range"))) setZoom({ x: [...xaxis.range], y: [...yaxis.range] });
    });
    paretoChart.on("plotly_doubleclick", () => setZoom(null));
    getElement("reset-zoom").addEventListener("click", () => setZoom(null));
  }
  // Plotly would treat every swipe as a zoom. A tap still reaches it, as a click.
  for (const chart of queryAll(".chart")) chart.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  for (const [name, select] of Object.entries(selects)) select.addEventListener("change", () => updateState({ [name]: select.value }));
  for (const button of queryAll(".copy")) button.addEventListener("click", copyCommand);
  for (const checkbox of queryAll("#auto-reload")) setInterval(() => checkbox.checked && location.reload(), RELOAD_INTERVAL_MS);
  addEventListener("click", ({ target }) => {
    const key = target.closest?.("[data-key]")?.dataset.key;
    if (key) updateState({ network: key });
    if (!target.matches?.(".show-details")) return;
    selection.focus({ preventScroll: true });
    selection.scrollIntoView();
  });
  addEventListener("hashchange", loadStateFromUrl);
  addEventListener("resize", renderPage);
  addEventListener("beforeprint", () => setPrinting(true));
  addEventListener("afterprint", () => setPrinting(false));
})();
