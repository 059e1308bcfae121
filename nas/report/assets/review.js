// The timeline and the frame viewer of review.html. A row is one captured frame.
(() => {
  const data = JSON.parse(document.getElementById("review-data").textContent);
  const timeline = document.getElementById("timeline");
  const COLOURS = ["#cc79a7", "#56b4e9", "#e69f00", "#009e73", "#0072b2", "#d55e00", "#999999", "#f0e442"];
  const SENT = 1;
  const ALARM = 2;
  const rowCount = data.flags.length;
  let selectedIndex = 0; // among the thumbnails

  const getTime = (row) => (row === rowCount ? data.endTime : (data.times?.[row] ?? (row * data.endTime) / rowCount));
  const getColour = (organIndex) => COLOURS[organIndex % COLOURS.length];
  const getImageSource = (index) => `data:image/jpeg;base64,${data.thumbnails[index]}`;

  function formatTime(seconds) {
    const pad = (value) => String(Math.floor(value)).padStart(2, "0");
    return `${Math.floor(seconds / 3600)}:${pad((seconds / 60) % 60)}:${pad(seconds % 60)}`;
  }

  // Draws each pixel column from all of its rows, so that a single alarm is visible in a long study.
  function drawTrack(canvas) {
    const width = (canvas.width = canvas.clientWidth);
    const height = (canvas.height = canvas.clientHeight);
    const context = canvas.getContext("2d");
    let firstRow = 0;
    for (let x = 0; x < width; x++) {
      while (getTime(firstRow + 1) <= (x * data.endTime) / width) firstRow++;
      let endRow = firstRow + 1;
      while (endRow < rowCount && getTime(endRow) < ((x + 1) * data.endTime) / width) endRow++;
      const flags = [...data.flags.slice(firstRow, endRow)];
      const [colour, fraction] = {
        organ: [getColour(data.organIndices[firstRow]), 1],
        alarm: ["#b3261e", Number(flags.some((flag) => flag & ALARM))],
        sent: ["#5b6575", flags.filter((flag) => flag & SENT).length / flags.length],
      }[canvas.dataset.track];
      context.fillStyle = colour;
      context.fillRect(x, height, 1, -Math.ceil(fraction * height));
    }
  }

  function showThumbnail(index) {
    selectedIndex = Math.min(Math.max(index, 0), data.thumbnails.length - 1);
    const row = data.thumbnailRows[selectedIndex];
    const parts = [`Frame ${data.thumbnailFrames[selectedIndex]} at ${formatTime(getTime(row))}`];
    if (data.organs.length) parts.push(data.organs[data.organIndices[row]]);
    if (data.flags[row] & ALARM) parts.push("alarm");
    parts.push(data.flags[row] & SENT ? "sent" : "not sent");
    document.getElementById("frame").src = getImageSource(selectedIndex);
    document.getElementById("frame-caption").textContent = parts.join(", ");
    document.getElementById("cursor").style.left = `${(100 * getMiddleTime(row)) / data.endTime}%`;
    timeline.ariaValueNow = row;
    timeline.ariaValueText = parts.join(", ");
  }

  function getMiddleTime(row) {
    return (getTime(row) + getTime(row + 1)) / 2;
  }

  function showNearestThumbnail(time) {
    const distances = data.thumbnailRows.map((row) => Math.abs(getMiddleTime(row) - time));
    showThumbnail(distances.indexOf(Math.min(...distances)));
  }

  function selectPointerPosition(event) {
    if (event.buttons !== 1) return;
    const bounds = timeline.getBoundingClientRect();
    showNearestThumbnail((data.endTime * (event.clientX - bounds.left)) / bounds.width);
  }

  timeline.addEventListener("pointerdown", selectPointerPosition);
  timeline.addEventListener("pointermove", selectPointerPosition);
  timeline.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -50, PageDown: 50, Home: -Infinity, End: Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    showThumbnail(selectedIndex + step);
  });
  document.getElementById("episodes")?.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (!button) return;
    showNearestThumbnail(getMiddleTime(Number(button.dataset.row)));
    document.getElementById("frame").scrollIntoView({ block: "nearest" });
  });
  for (const image of document.querySelectorAll("[data-thumbnail]")) image.src = getImageSource(image.dataset.thumbnail);
  document.querySelectorAll("#organ-legend span").forEach((span, index) => (span.style.borderColor = getColour(index)));
  new ResizeObserver(() => timeline.querySelectorAll("canvas").forEach(drawTrack)).observe(timeline);
  showNearestThumbnail(getMiddleTime(data.startRow));
})();
