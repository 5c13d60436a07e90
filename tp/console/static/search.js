// The matrix's search. A word is text to find in a run, or `key=value` for one of its settings or facts.

import { matcher } from "./dom.js";

const FACTS = ["id", "status", "project", "experiment", "method", "profile", "sweep"];
const ALSO = { run: "id", state: "status" };

function plainText(row, columns) {
  const settings = columns.filter((column) => column.kind === "config").map((column) => column.value(row));
  return [...FACTS.map((fact) => row[fact]), ...settings.filter((value) => typeof value === "string")].join("\n");
}

/** Numbers are equal by value, however they are written. Text must be whole, and `*` stands for any part. */
function equalTo(wanted) {
  const escaped = wanted.split("*").map((part) => part.replace(/[\\^$.|?+()[\]{}]/g, "\\$&"));
  const pattern = new RegExp(`^${escaped.join(".*")}$`, "is");
  return (value) => {
    if (value == null || !wanted) return value != null;
    return (typeof value === "number" && value === Number(wanted)) || pattern.test(String(value).replace(/\s/g, ""));
  };
}

/** The end of a key will do: `lr` is `policy.optimizer.kwargs.lr`, and not `min_lr`. */
function keyed(word, columns) {
  const key = word.slice(0, word.indexOf("=")).toLowerCase();
  const equals = equalTo(word.slice(word.indexOf("=") + 1));
  const named = columns.filter(({ kind, name }) => kind !== "metric" && `.${name.toLowerCase()}`.endsWith(`.${key}`));
  const fact = FACTS.find((name) => name === (ALSO[key] ?? key));
  return (row) => (fact && equals(row[fact])) || named.some((column) => equals(column.value(row)));
}

export function searcher(query, columns) {
  const tests = query
    .replace(/\s*=\s*/g, "=")
    .split(/\s+/)
    .filter(Boolean)
    .map((word) => {
      if (/^[^=]+!=/.test(word)) {
        const equal = keyed(word.replace("!=", "="), columns);
        return (row) => !equal(row);
      }
      if (word.includes("=")) return keyed(word, columns);
      const matches = matcher(word);
      return (row) => matches((row.text ??= plainText(row, columns)));
    });
  return (row) => tests.every((test) => test(row));
}
