"use strict";

const NULL_TEXT = "-";
const WALL_SYMBOL = "#";
const EMPTY_SYMBOL = ".";
const WALL_COLOR = "#4d4d4d";
const NO_VALUE_COLOR = "#d9d9d9";
const DARK_COLOR_THRESHOLD = 0.55; // The palette is dark below this fraction of its range.
const MAX_ANNOTATED_COLUMN_COUNT = 12; // The cells of a wider grid are too small for numbers.
const MAX_FIXED_POINT_VALUE = 1e6;
const GRID_WIDTH_REM = { perColumn: 2.2, min: 10, max: 26 };

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function clamp(value, min, max) {
  return Math.min(max, Math.max(min, value));
}

/** Return `rows` sorted by one column, with nulls last. `direction` is 1 for ascending or -1 for descending. */
function sortRows(rows, columnIndex, direction) {
  const items = rows.map((row) => {
    const text = row.cells[columnIndex].textContent;
    return { row, text, isNull: text === NULL_TEXT, number: Number(text.replace(/inf$/, "Infinity")) };
  });
  const isNumeric = items.every((item) => item.isNull || !Number.isNaN(item.number));
  const collator = new Intl.Collator("en", { numeric: true });
  const compareItems = (a, b) => (isNumeric ? a.number - b.number : collator.compare(a.text, b.text));
  items.sort((a, b) => a.isNull - b.isNull || direction * compareItems(a, b));
  return items.map((item) => item.row);
}

function addSortButtons(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, columnIndex) => {
    heading.replaceChildren(createElement("button", { type: "button" }, heading.textContent));
    heading.addEventListener("click", () => {
      const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      const sortedRows = sortRows(rows, columnIndex, direction);
      body.replaceChildren();
      body.append(...sortedRows);
    });
  });
}

function addRowFilter(table) {
  const rows = [...table.tBodies[0].rows];
  const rowTexts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join("\n").toLowerCase());
  const input = createElement("input", { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows" });
  const status = createElement("output", { className: "note" });

  function applyFilter() {
    const query = input.value.trim().toLowerCase();
    rows.forEach((row, index) => {
      row.hidden = !rowTexts[index].includes(query);
    });
    const visibleCount = rows.filter((row) => !row.hidden).length;
    status.value = query ? `${visibleCount} of ${rows.length} rows` : `${rows.length} rows`;
  }

  input.addEventListener("input", applyFilter);
  applyFilter();
  table.parentElement.before(createElement("div", { className: "controls" }, input, status));
}

function formatValue(value, decimals) {
  return Math.abs(value) < MAX_FIXED_POINT_VALUE ? value.toFixed(decimals) : value.toPrecision(1);
}

/** Set the color, text and tooltip of each cell of `grid` from `values`, which are in row-major order. */
function renderGrid(grid, values, data) {
  const [low, high] = data.colorLimits;
  values.forEach((value, state) => {
    const cell = grid.children[state];
    if (value === null) {
      const symbol = data.cellSymbols[state];
      cell.title = `state ${state}`;
      cell.textContent = symbol === WALL_SYMBOL || symbol === EMPTY_SYMBOL ? "" : symbol;
      cell.style.background = symbol === WALL_SYMBOL ? WALL_COLOR : NO_VALUE_COLOR;
      cell.style.color = "#111";
      return;
    }
    const text = formatValue(value, data.decimals);
    const fraction = clamp((value - low) / (high - low || 1), 0, 1);
    cell.title = `state ${state}: ${text}`;
    cell.textContent = data.columnCount <= MAX_ANNOTATED_COLUMN_COUNT ? text : "";
    cell.style.background = data.palette[Math.round(fraction * (data.palette.length - 1))];
    cell.style.color = fraction < DARK_COLOR_THRESHOLD ? "#fff" : "#111";
  });
}

function createColorbar(data) {
  const [lowText, highText] = data.colorLimits.map((limit) => formatValue(limit, data.decimals));
  const gradient = createElement("span", { className: "colorbar" });
  gradient.style.background = `linear-gradient(to right, ${data.palette})`;
  return createElement("p", { className: "controls note" }, `value: ${lowText}`, gradient, highText);
}

/** Add the slider and its grids to `section`. `data` is a SliderData, which report/slider.py defines. */
function addCheckpointSlider(section, data) {
  const container = createElement("div", { className: "grids" });
  const minGridWidth = clamp(GRID_WIDTH_REM.perColumn * data.columnCount, GRID_WIDTH_REM.min, GRID_WIDTH_REM.max);
  container.style.setProperty("--column-count", data.columnCount);
  container.style.setProperty("--row-count", data.cellSymbols.length / data.columnCount);
  container.style.setProperty("--min-grid-width", `${minGridWidth}rem`);

  function appendGrid(caption) {
    const cells = data.cellSymbols.map(() => createElement("span"));
    const grid = createElement("div", { className: "grid" }, ...cells);
    container.append(createElement("figure", {}, createElement("figcaption", {}, caption), grid));
    return grid;
  }

  renderGrid(appendGrid("exact"), data.exactValues, data);
  const methodGrids = data.methods.map((method) => appendGrid(method.name));

  const lastIndex = data.checkpoints.length - 1;
  const slider = createElement("input", { type: "range", min: 0, max: lastIndex, value: lastIndex, ariaLabel: "Checkpoint" });
  const status = createElement("output");

  function showCheckpoint() {
    const checkpointIndex = slider.valueAsNumber;
    status.value = `after ${data.checkpoints[checkpointIndex].toLocaleString("en")} ${data.checkpointUnit}`;
    data.methods.forEach((method, index) => renderGrid(methodGrids[index], method.grids[checkpointIndex], data));
  }

  slider.addEventListener("input", showCheckpoint);
  showCheckpoint();
  section.append(createElement("div", { className: "controls" }, slider, status), container, createColorbar(data));
}

for (const table of document.querySelectorAll("table")) {
  if (table.tBodies[0].rows.length > 1) {
    addSortButtons(table);
    addRowFilter(table);
  }
}

const sliderDataElement = document.querySelector("#checkpoints script");
if (sliderDataElement) {
  addCheckpointSlider(sliderDataElement.parentElement, JSON.parse(sliderDataElement.textContent));
}
