// A sliding window over the trace lines that match the ladder's filters.

import { fetchApi } from "./navigation.js";

const MAX_ROW_COUNT = 600;
export const END_OFFSET = Number.MAX_SAFE_INTEGER;

/**
 * Holds the rows between the byte offsets `start` and `end` that match `filters`, and calls `onRows` when they change.
 * Loading a page at one end trims the other end to MAX_ROW_COUNT rows.
 */
export class TraceWindow {
  constructor(filters, onRows) {
    Object.assign(this, { filters, onRows, rows: [], start: 0, end: 0, size: 0 });
  }

  get hasNextPage() {
    return this.end < this.size;
  }

  async #fetchPage(position) {
    const page = await fetchApi("lines", { ...this.filters, ...position });
    this.size = page.size;
    return page;
  }

  #setRows(rows) {
    this.rows = rows;
    this.onRows(this);
  }

  async loadPageAt(position) {
    const { rows, start, end } = await this.#fetchPage(position);
    Object.assign(this, { start, end });
    this.#setRows(rows);
  }

  async loadNextPage() {
    const page = await this.#fetchPage({ after: this.end });
    const rows = [...this.rows, ...page.rows];
    this.end = page.end;
    if (rows.length > MAX_ROW_COUNT) this.start = rows.at(-MAX_ROW_COUNT).at;
    if (page.rows.length) this.#setRows(rows.slice(-MAX_ROW_COUNT));
  }

  async loadPreviousPage() {
    const page = await this.#fetchPage({ before: this.start });
    const rows = [...page.rows, ...this.rows];
    this.start = page.start;
    if (rows.length > MAX_ROW_COUNT) this.end = rows[MAX_ROW_COUNT].at;
    if (page.rows.length) this.#setRows(rows.slice(0, MAX_ROW_COUNT));
  }
}
