// The study timelines and the tooltip, which both pages use. Each segment is an element with its own tooltip text.
"use strict";

function createElement(tag, className = "", ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

const formatInteger = (value) => value.toLocaleString("en");

// Shows `text` next to `pointer` and inside the window. Hides the tooltip if `text` is empty.
function updateTooltip(text, pointer) {
  const GAP_PX = 14;
  const tooltip = document.getElementById("tooltip");
  tooltip.hidden = !text;
  if (!text) return;
  tooltip.textContent = text;
  const fitsBelow = pointer.clientY + GAP_PX + tooltip.offsetHeight < innerHeight;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth;
  tooltip.style.left = `${Math.max(0, Math.min(pointer.clientX + GAP_PX, maxLeft))}px`;
  tooltip.style.top = `${pointer.clientY + (fitsBelow ? GAP_PX : -GAP_PX - tooltip.offsetHeight)}px`;
}

// Returns an axis with round frame numbers, for the tracks of a study of `frameCount` frames.
function createFrameAxis(frameCount) {
  const unit = 10 ** Math.max(0, Math.floor(Math.log10(frameCount / 5)));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= frameCount / 5);
  const axis = createElement("div", "frame-axis");
  for (let frame = 0; frame < 0.85 * frameCount; frame += step) {
    axis.append(createElement("span", "", formatInteger(frame)));
    axis.lastChild.style.left = `${(100 * frame) / frameCount}%`;
  }
  return axis;
}

// Fills each visible `.timelines` container that is still empty.
function drawTimelines() {
  const ORGAN_COLOURS = ["#cc79a7", "#e69f00", "#56b4e9", "#009e73", "#8c6d31", "#0072b2", "#d55e00", "#7b68ee", "#999999"];
  const TRACK_LABELS = { truth: "label", raw: "raw", decoded: "decoded", sent: "sent", anomaly: "lesions", alarm: "alarms" };
  const BINARY_STYLES = {
    sent: { name: "sent", colour: "#1c2430", absence: "nothing sent" },
    anomaly: { name: "labelled lesion", colour: "#b3261e", absence: "no labelled lesion" },
    alarm: { name: "alarm", colour: "#ef8a80", absence: "no alarm" },
  };

  for (const container of document.querySelectorAll(".timelines:empty")) {
    if (container.closest("[hidden]")) continue;
    const { organs, studies } = JSON.parse(container.dataset.timelines);
    const organStyles = organs.map((name, index) => ({ name, colour: ORGAN_COLOURS[index % ORGAN_COLOURS.length] }));
    const usedStyles = new Set();

    const createSegments = (study, track) => {
      const { values, lengths, exact } = study[track];
      let end = 0;
      const segments = values.map((value, index) => {
        end += lengths[index];
        return { value, start: end - lengths[index], length: lengths[index] };
      });
      // Short segments have a minimum width, so they are drawn last to keep longer ones from covering them.
      segments.sort((a, b) => b.length - a.length);
      return segments.flatMap(({ value, start, length }) => {
        const style = track in BINARY_STYLES ? value === 1 && BINARY_STYLES[track] : organStyles[value];
        if (!style) return [];
        usedStyles.add(style);
        const segment = createElement("i");
        segment.style.cssText = `left:${(100 * start) / study.frames}%;width:${(100 * length) / study.frames}%;background:${style.colour}`;
        const frames = `frames ${formatInteger(start + 1)} to ${formatInteger(start + length)}`;
        segment.dataset.tooltip = `${TRACK_LABELS[track]}: ${style.name}\n${exact ? "" : "about "}${frames}`;
        return [segment];
      });
    };
    const figures = studies.map((study) => {
      const tracks = Object.keys(TRACK_LABELS).filter((track) => study[track]).map((track) => [track, createSegments(study, track)]);
      const rows = tracks.flatMap(([track, segments]) => !segments.length ? [] : [
        createElement("span", "", TRACK_LABELS[track] + (study[track].exact ? "" : " ≈")),
        createElement("div", `track ${track}`, ...segments),
      ]);
      if (rows.length) rows.push(createElement("span", "", "frame"), createFrameAxis(study.frames));
      const absences = tracks.flatMap(([track, segments]) => (segments.length ? [] : BINARY_STYLES[track]?.absence ?? []));
      const caption = createElement("figcaption", "", createElement("b", "", study.study), [study.caption, ...absences].join(", "));
      return createElement("figure", "timeline", caption, ...rows);
    });
    const legendStyles = [...organStyles, ...Object.values(BINARY_STYLES)].filter((style) => usedStyles.has(style));
    const legendEntries = legendStyles.map(({ name, colour }) => {
      const swatch = createElement("span", "swatch");
      swatch.style.background = colour;
      return createElement("span", "", swatch, ` ${name}`);
    });
    const list = Object.assign(createElement("div", "scroll-y", ...figures), { tabIndex: 0 });
    container.append(createElement("div", "legend", ...legendEntries), list);
  }
}

drawTimelines();
addEventListener("mousemove", (event) => updateTooltip(event.target.dataset?.tooltip, event), { capture: true });
addEventListener("scroll", () => updateTooltip(), { capture: true });
