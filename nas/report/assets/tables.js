// Marks the tables that are wider than their container, and hides each cell whose text the container would cut.
"use strict";

// A number that is cut at an edge reads as another number, so a cell is visible in full or not at all.
function hideClippedCells(container) {
  const bounds = container.getBoundingClientRect();
  const range = document.createRange();
  const clippedCells = new Set();
  for (const row of container.classList.contains("overflowing") ? container.querySelectorAll("tr") : []) {
    const [label, ...cells] = row.cells;
    const left = Math.max(bounds.left, label.getBoundingClientRect().right); // the first column is sticky
    for (const cell of cells) {
      range.selectNodeContents(cell);
      const text = range.getBoundingClientRect();
      const canFit = text.width <= bounds.right - left;
      if (canFit && (text.left < left - 0.5 || text.right > bounds.right + 0.5)) clippedCells.add(cell);
    }
  }
  for (const cell of container.querySelectorAll("td, th")) cell.classList.toggle("clipped", clippedCells.has(cell));
}

function updateOverflow(container) {
  const isOverflowing = container.scrollWidth > container.clientWidth + 1;
  container.classList.toggle("overflowing", isOverflowing);
  if (isOverflowing) container.tabIndex = 0;
  else container.removeAttribute("tabindex");
  hideClippedCells(container);
}

for (const container of document.querySelectorAll(".scroll")) {
  const observer = new ResizeObserver(() => requestAnimationFrame(() => updateOverflow(container)));
  for (const element of [container, container.querySelector("table")]) observer.observe(element);
  container.addEventListener("scroll", () => hideClippedCells(container), { passive: true });
}
