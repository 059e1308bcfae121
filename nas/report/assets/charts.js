// Builds the Plotly figures of report.html: the Pareto plot, from nas/report/plot_data.py, and the layer chart.
"use strict";

const charts = (() => {
  const TEXT_COLOUR = "#1c2430";
  const GREY = "#667080";
  const RED = "#b3261e";
  const GRID_COLOUR = "#e8ebef";
  const FONT_FAMILY = getComputedStyle(document.body).fontFamily;
  const LABEL_FONT_PX = 11;
  const LINE_HEIGHT_PX = 15;
  const HIT_RADIUS_PX = 16;
  const COINCIDENT_RADIUS_PX = 7;
  const MIN_TICK_GAP_PX = 48;
  const LABEL_SHIFTS = [...Array(12).keys()]; // how many steps a line's label may move to find free space
  // By point kind, in drawing order.
  const MARKERS = {
    trial: { size: 6, opacity: 0.3 },
    finalist: { size: 8, symbol: "circle-open", line: { width: 1.5 } },
    trial_front: { size: 9 },
    reference: { size: 11, symbol: "diamond" },
    over_budget: { size: 12, symbol: "x" },
    rival: { size: 17, symbol: "star" },
    front: { size: 12, line: { width: 1, color: "white" } },
  };
  const OP_STYLES = {
    CONV_2D: { name: "Convolution", color: "#0072b2" },
    DEPTHWISE_CONV_2D: { name: "Depthwise", color: "#009e73" },
    RESIZE: { name: "Resize", color: "#1c2430" },
    OVERHEAD: { name: "Overhead", color: "#8c6d31" },
    HARD_SWISH: { name: "Hard-swish", color: "#e69f00" },
  };
  const OTHER_OP_STYLE = { name: "Other", color: "#cc79a7" };

  // Plotly parses tags in every string, so all text from a run must be escaped.
  const escapeText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("\n", "<br>");
  const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);
  const getKey = (point) => `${point.run_index}-${point.id}`;
  const formatEstimate = ([value, low, high]) => value.toFixed(3) + (low === null ? "" : ` (${low.toFixed(3)}–${high.toFixed(3)})`);
  const buildAxis = (settings) => ({ gridcolor: GRID_COLOUR, zeroline: false, ...settings });
  const buildLayout = (settings) => ({ font: { family: FONT_FAMILY, size: 12, color: TEXT_COLOUR }, showlegend: false, ...settings });
  const buildTitle = (lines) => ({ text: escapeText(lines.join("\n")), font: { size: LABEL_FONT_PX }, standoff: 8 });

  const textContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: `${LABEL_FONT_PX}px ${FONT_FAMILY}` });
  const measureWidth = (line) => textContext.measureText(line).width;

  function wrapText(text, maxWidth) {
    const lines = [];
    for (const word of text.split(/\s+/)) {
      const extendedLine = `${lines.at(-1)} ${word}`;
      if (lines.length && measureWidth(extendedLine) <= maxWidth) lines[lines.length - 1] = extendedLine;
      else lines.push(word);
    }
    return lines;
  }

  // Returns the `items` whose position, `getPixel(item)`, is at least `minGap` after that of the previous one kept.
  function filterByGap(items, getPixel, minGap) {
    const kept = [];
    for (const item of items) {
      if (!kept.length || getPixel(item) - getPixel(kept.at(-1)) >= minGap) kept.push(item);
    }
    return kept;
  }

  // Returns round costs from `low` to `high`, which `toX` maps to pixels, with space for their labels between them.
  function computeCostTicks([low, high], toX) {
    const selectSpaced = (values) => values.reduce((ticks, value) => {
      const isFree = ticks.every((tick) => Math.abs(toX(tick) - toX(value)) >= MIN_TICK_GAP_PX);
      return value >= low && value <= high && isFree ? [...ticks, value] : ticks;
    }, []);
    const firstPower = Math.floor(Math.log10(low));
    const decades = Array.from({ length: Math.ceil(Math.log10(high)) - firstPower + 1 }, (_, index) => 10 ** (firstPower + index));
    const logTicks = selectSpaced([1, 2, 5, 3].flatMap((mantissa) => decades.map((decade) => mantissa * decade)));
    if (logTicks.length >= 3) return logTicks;
    // A narrow range is nearly linear.
    const unit = 10 ** Math.floor(Math.log10((high - low) / 4));
    const step = unit * [5, 2, 1].find((factor) => factor === 1 || factor * unit <= (high - low) / 4);
    return selectSpaced(Array.from({ length: 12 }, (_, index) => (Math.ceil(low / step) + index) * step));
  }

  const formatTick = (value) => value.toLocaleString("en", { maximumSignificantDigits: 7, notation: value >= 1e4 ? "compact" : "standard" });

  // Returns the size of a Pareto layout's plotting area, and functions from data to pixels from its top left.
  function getPlotArea({ width, height, margin, xaxis, yaxis }) {
    const normalize = (value, [low, high]) => (value - low) / (high - low);
    const area = { width: width - margin.l - margin.r, height: height - margin.t - margin.b };
    area.toX = (cost) => area.width * normalize(Math.log10(cost), xaxis.range);
    area.toY = (score) => area.height * (1 - normalize(score, yaxis.range));
    return area;
  }

  // Returns the point nearest to `pointer`, if one is in range, then the other networks that coincide with it. A large
  // marker directly under the pointer takes precedence over any trial, and a front point over its neighbours.
  function findPointsAt(chart, pointer) {
    const area = getPlotArea(chart.layout);
    const bounds = chart.getBoundingClientRect();
    const pointerX = pointer.clientX - bounds.left - chart.layout.margin.l;
    const pointerY = pointer.clientY - bounds.top - chart.layout.margin.t;
    const hits = chart.data.flatMap((trace, traceIndex) =>
      (trace.customdata ?? []).flatMap((point, index) => {
        const x = area.toX(trace.x[index]);
        const y = area.toY(trace.y[index]);
        const distance = Math.hypot(x - pointerX, y - pointerY);
        const isVisible = x >= 0 && x <= area.width && y >= 0 && y <= area.height;
        if (!isVisible || distance > HIT_RADIUS_PX) return [];
        const isDirectHit = trace.name !== "trial" && distance <= trace.marker.size / 2 + 2;
        const bonus = HIT_RADIUS_PX + (trace.name === "front" ? 2 : 0) + traceIndex / 100;
        return [{ ...point, x, y, rank: isDirectHit ? distance - bonus : distance }];
      }),
    );
    const [nearest] = hits.sort((a, b) => a.rank - b.rank);
    const coincident = hits.filter(({ x, y }) => Math.hypot(x - nearest.x, y - nearest.y) <= COINCIDENT_RADIUS_PX);
    return coincident.filter((point, index) => coincident.findIndex(({ key }) => key === point.key) === index);
  }

  // Returns a function from a label to a list of zero or one annotations. It uses the label's first position that
  // is inside `area` and overlaps none of the `occupied` boxes, and appends the label's box to them.
  function createLabelPlacer(area, occupied) {
    const overlaps = (a, b) => a.left < b.left + b.width && b.left < a.left + a.width && a.top < b.top + b.height && b.top < a.top + a.height;
    const isInside = (box) => box.left >= 0 && box.top >= 0 && box.left + box.width <= area.width && box.top + box.height <= area.height;
    const isFree = (box) => isInside(box) && !occupied.some((other) => overlaps(box, other));
    return ({ lines, color, anchor: [cost, score], getPositions, isVertical = false, hasLeaderLine = false }) => {
      if (!isInside({ left: area.toX(cost), top: area.toY(score), width: 0, height: 0 })) return [];
      const size = [Math.max(...lines.map(measureWidth)) + 4, lines.length * LINE_HEIGHT_PX + 2];
      const [width, height] = isVertical ? size.reverse() : size;
      const box = getPositions(width, height).map(([left, top]) => ({ left, top, width, height })).find(isFree);
      if (!box) return [];
      occupied.push(box);
      const dx = box.left + width / 2 - area.toX(cost);
      const dy = box.top + height / 2 - area.toY(score);
      const offset = hasLeaderLine
        ? { ax: dx, ay: dy, arrowhead: 0, arrowwidth: 0.6, arrowcolor: GREY, standoff: 6 }
        : { showarrow: false, xshift: dx, yshift: -dy };
      return [{
        text: escapeText(lines.join("\n")), font: { size: LABEL_FONT_PX, color }, bgcolor: "#ffffffa0", borderpad: 0,
        textangle: isVertical ? -90 : 0, x: Math.log10(cost), y: score, xanchor: "center", yanchor: "middle", ...offset,
      }];
    };
  }

  function buildPointLabel(point, area) {
    const x = area.toX(point.cost);
    const y = area.toY(point.score[0]);
    // No point lies above and to the left of a Pareto front, so that position comes first.
    const getPositions = (width, height) => [10, 24].flatMap((gap) => [
      [x - width - 2, y - height - gap], [x + 2, y + gap], [x + 2, y - height - gap], [x - width - 2, y + gap],
      [x + gap, y - height / 2], [x - width - gap, y - height / 2], [x - width / 2, y - height - gap], [x - width / 2, y + gap],
    ]);
    const lines = wrapText(truncateText(point.label || point.name, 50), 170);
    return { lines, color: point.color, anchor: [point.cost, point.score[0]], getPositions, hasLeaderLine: true };
  }

  function buildLimitLabel([limit, label], { bounds: [, maxCost] }, { bounds: [bottom, top] }, area) {
    const cost = Math.min(limit, maxCost * 0.999);
    const lines = wrapText(limit < maxCost ? label : `${label}, off the axis`, area.height * 0.7);
    const getPositions = (width, height) =>
      [-width - 1, 1].flatMap((dx) => LABEL_SHIFTS.map((shift) => [area.toX(cost) + dx, area.height - height - 2 - 24 * shift]));
    return { lines, color: RED, anchor: [cost, (bottom + top) / 2], getPositions, isVertical: true };
  }

  function buildReferenceLabel({ label, value, colour }, { bounds: [minCost, maxCost] }, { bounds: [bottom, top] }, area) {
    const score = Math.max(value, bottom + (top - bottom) / 1000);
    const lines = wrapText(`${truncateText(label, 70)}: ${value.toFixed(3)}${value > bottom ? "" : ", off the axis"}`, area.width - 50);
    const getPositions = (width, height) => {
      const lefts = [2, (area.width - width) / 2, area.width - width - 2];
      const offsets = LABEL_SHIFTS.flatMap((shift) => [-height - 1 - 8 * shift, 1 + 8 * shift]);
      return offsets.flatMap((dy) => lefts.map((left) => [left, area.toY(score) + dy]));
    };
    return { lines, color: colour, anchor: [Math.sqrt(minCost * maxCost), score], getPositions };
  }

  const getColour = (plot, runIndex, kind) => plot.kind_colours[kind] ?? plot.runs[runIndex].colour;
  const getCoordinates = (points) => ({ x: points.map((point) => point.cost), y: points.map((point) => point.score[0]) });

  // Returns the scaling curve of each run, then a trace for each point kind and run.
  function buildParetoTraces(plot, points, split, state) {
    const formatTooltip = (point) => [
      point.name + (plot.runs.length > 1 ? ` of ${plot.runs[point.run_index].name}` : ""),
      plot.legend[point.kind].split(/[:.]/)[0],
      `Score: ${formatEstimate(point.score)}`,
      ...point.tooltip_lines[split],
    ].join("\n");
    const curves = plot.runs.map((_, runIndex) => ({
      name: "scaling",
      ...getCoordinates(points.filter((point) => point.run_index === runIndex && point.unpruned)),
      mode: "lines",
      line: { width: 1.3, dash: "5px,3px", color: getColour(plot, runIndex, "reference") },
    }));
    const groups = Object.entries(MARKERS).flatMap(([kind, marker]) =>
      plot.runs.map((run, runIndex) => {
        const group = points.filter((point) => point.run_index === runIndex && point.kind === kind);
        const color = getColour(plot, runIndex, kind);
        const isSelectionView = split === "validation" && state.axis === run.cost_axis && state.score === "0";
        const getErrors = (boundIndex) => group.map(({ score }) => Math.abs((score[boundIndex] ?? score[0]) - score[0]));
        return {
          name: kind,
          ...getCoordinates(group),
          customdata: group.map((point) => ({ key: getKey(point), tooltip: formatTooltip(point) })),
          mode: isSelectionView && ["front", "trial_front"].includes(kind) ? "lines+markers" : "markers",
          line: { shape: "hv", width: 1.5, color },
          marker: { ...marker, color },
          error_y: { visible: marker.size > MARKERS.trial_front.size, array: getErrors(2), arrayminus: getErrors(1), color: `${color}70`, thickness: 1.5, width: 0 },
        };
      }),
    );
    return [...curves, ...groups];
  }

  function buildParetoLayout(costAxis, scoreAxis, width, height) {
    const xTitle = wrapText(costAxis.title, width - 90);
    const yTitle = wrapText(truncateText(scoreAxis.title, 100), height - 70);
    const layout = buildLayout({
      width,
      height,
      margin: { l: 46 + LINE_HEIGHT_PX * yTitle.length, r: 20, t: 8, b: 32 + LINE_HEIGHT_PX * xTitle.length, autoexpand: false },
      hovermode: false,
      xaxis: buildAxis({ type: "log", range: costAxis.bounds.map(Math.log10), title: buildTitle(xTitle), showline: true, tickangle: 0 }),
      yaxis: buildAxis({ range: [...scoreAxis.bounds], title: buildTitle(yTitle), showline: true }),
    });
    layout.xaxis.tickvals = computeCostTicks(costAxis.bounds, getPlotArea(layout).toX);
    layout.xaxis.ticktext = layout.xaxis.tickvals.map(formatTick);
    return layout;
  }

  // Returns the figure of `plot` for the split, axes and selected network in `state`. Any `zoom` has the axes' ranges.
  function buildParetoFigure(plot, state, zoom, width, height) {
    const { split } = state;
    const selectBounds = (axis, zoomedBounds) => ({ ...axis, bounds: zoomedBounds ?? (state.range === "all" ? axis.full_bounds : axis.bounds) });
    const costAxis = selectBounds(plot.cost_axes[state.axis], zoom?.x.map((exponent) => 10 ** exponent));
    const scoreAxis = selectBounds(plot.score_axes[state.score], zoom?.y);
    scoreAxis.title = scoreAxis.title.replace("Score", split === "test" ? "Test score" : "Validation score");
    const getScore = (item) => item.scores[split]?.[state.score];
    const points = plot.points
      .map((point) => ({ ...point, cost: point.costs[split]?.[state.axis], score: getScore(point), color: getColour(plot, point.run_index, point.kind) }))
      .filter((point) => point.cost && point.score)
      .sort((a, b) => a.cost - b.cost);
    const referenceLines = plot.reference_lines.filter(getScore).map((line) => ({ ...line, value: getScore(line)[0] }));
    referenceLines.sort((a, b) => a.value - b.value);

    const traces = buildParetoTraces(plot, points, split, state);
    // A finalist has the same id as its trial; highlight the finalist.
    const matches = points.filter((point) => getKey(point) === state.network);
    const selected = matches.find((point) => point.kind !== "trial") ?? matches[0];
    if (selected) {
      const marker = { size: 21, symbol: "circle-open", color: TEXT_COLOUR, line: { width: 1.5 } };
      traces.push({ name: "selected", ...getCoordinates([selected]), mode: "markers", marker });
    }

    const layout = buildParetoLayout(costAxis, scoreAxis, width, height);
    layout.shapes = [
      ...costAxis.limits.map(([x]) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: RED, width: 1.2, dash: "dash" } })),
      ...referenceLines.map(({ value, colour }) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: value, y1: value, line: { color: colour, width: 1.2, dash: "dot" } })),
    ];
    const area = getPlotArea(layout);
    const getMarkerBox = (point) => ({ left: area.toX(point.cost) - 6, top: area.toY(point.score[0]) - 6, width: 12, height: 12 });
    const getPriority = (point) => (point === selected ? Infinity : point.label_priority);
    const priorityPoints = points.filter(getPriority).sort((a, b) => getPriority(b) - getPriority(a));
    const otherPoints = plot.runs.length > 1 ? [] : points.filter((point) => point.label && !getPriority(point));
    const labels = [
      ...priorityPoints.map((point) => buildPointLabel(point, area)),
      ...costAxis.limits.filter(([, label]) => label).map((limit) => buildLimitLabel(limit, costAxis, scoreAxis, area)),
      ...referenceLines.map((line) => buildReferenceLabel(line, costAxis, scoreAxis, area)),
      ...otherPoints.map((point) => buildPointLabel(point, area)),
    ];
    layout.annotations = labels.flatMap(createLabelPlacer(area, points.filter((point) => point.kind !== "trial").map(getMarkerBox)));
    return { data: traces.filter((trace) => trace.x.length), layout };
  }

  // Returns the figure of a network's latency (upper panel) and live memory (lower panel) by op.
  function buildLayerFigure({ layers, latency_error: latencyError }, width) {
    const totalMs = layers.reduce((sum, op) => sum + (op.latency_ms ?? 0), 0);
    const formatLatency = (ms) =>
      ms === null ? "unsupported op" : `${ms.toPrecision(3)} ms (${latencyError}), ${((100 * ms) / totalMs).toFixed(1)}% of the total`;
    const formatTooltip = (op) =>
      escapeText(!op.shape.length ? `${op.name}: ${formatLatency(op.latency_ms)}` : [
        `${op.name}: ${op.kind}, ${op.shape.join("×")}`,
        formatLatency(op.latency_ms) + (op.checked ? "" : "; uncalibrated"),
        `${formatInteger(op.macs)} MACs, ${formatInteger(op.params)} parameters`,
        `${op.live_kib.toFixed(1)} KiB live`,
      ].join("\n"));
    const buildBars = (group, settings) =>
      ({ type: "bar", x: group.map((op) => op.index), hovertext: group.map(formatTooltip), hoverinfo: "text", width: 0.8, ...settings });

    const ops = layers.map((op, index) => ({ ...op, index, style: OP_STYLES[op.kind] ?? OTHER_OP_STYLE }));
    const traces = [...new Set(ops.map((op) => op.style))].flatMap((style) =>
      [true, false].map((isCalibrated) => {
        const { name, color } = style;
        const group = ops.filter((op) => op.style === style && op.checked === isCalibrated);
        const marker = { color, pattern: { shape: isCalibrated ? "" : "/", size: 5, solidity: 0.45 }, line: { color, width: 0.5 } };
        return buildBars(group, { y: group.map((op) => op.latency_ms), name: isCalibrated ? name : `${name}, uncalibrated`, marker });
      }),
    );
    traces.push(buildBars(ops, { y: ops.map((op) => op.live_kib), yaxis: "y2", marker: { color: "#9aa3b0" }, showlegend: false }));

    const getBlockName = (op) => truncateText(op.name.split(".")[0], 16);
    const blockStarts = ops.filter((op) => op.index === 0 || getBlockName(op) !== getBlockName(ops[op.index - 1]));
    const tickOps = filterByGap(blockStarts, (op) => (op.index * (width - 80)) / ops.length, LINE_HEIGHT_PX + 2);
    const ticks = { tickvals: tickOps.map((op) => op.index), ticktext: tickOps.map((op) => escapeText(getBlockName(op))) };
    return {
      data: traces.filter((trace) => trace.x.length),
      layout: buildLayout({
        width,
        height: 400,
        margin: { l: 56, r: 8, t: 30, b: 30 },
        hovermode: "x",
        hoverlabel: { align: "left", bgcolor: "white", bordercolor: GREY, font: { color: TEXT_COLOUR, size: 12 } },
        barmode: "overlay",
        showlegend: true,
        legend: { orientation: "h", y: 1, yanchor: "bottom" },
        xaxis: buildAxis({ anchor: "y2", fixedrange: true, ...ticks, ticks: "outside", tickangle: -90, automargin: true }),
        yaxis: buildAxis({ domain: [0.42, 1], fixedrange: true, automargin: true, title: buildTitle([`Latency, ms (${latencyError})`]) }),
        yaxis2: buildAxis({ domain: [0, 0.35], fixedrange: true, automargin: true, title: buildTitle(["Memory, KiB"]) }),
      }),
    };
  }

  return { buildParetoFigure, buildLayerFigure, findPointsAt, getKey, formatEstimate };
})();
