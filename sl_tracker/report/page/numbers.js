// Reads numbers as people type them, and writes them as the command line does.
const SUFFIXES = { k: 3, thousand: 3, m: 6, million: 6, b: 9, bn: 9, g: 9, billion: 9, t: 12, trillion: 12 };

// Gives NaN for text that is not one clear number. A comma only ever separates thousands.
function readNumber(text, takesSuffix) {
  const cleaned = text.trim().toLowerCase().replace(/\s*[x×*]\s*10\^/, "e").replace(/^10\^/, "1e");
  const [, digits, exponent = 0, suffix] = /^(\d+\.?\d*|\.\d+|[1-9]\d{0,2}(?:[,_ ]\d{3})+(?:\.\d+)?)(?:e([+-]?\d{1,3}))? ?([a-z]*)$/.exec(cleaned) ?? [];
  if (!digits || (suffix && (!takesSuffix || digits.includes(",")))) return NaN;
  return +`${digits.replace(/[,_ ]/g, "")}e${+exponent + (suffix ? SUFFIXES[suffix] : 0)}`;
}

function formatFlops(value, digits = 3) {
  const rounded = +value.toPrecision(digits);
  return (rounded >= 1e6 ? rounded.toExponential() : `${rounded}`).replace("e+", "e");
}

function formatSize(value, digits = 3) {
  const rounded = +value.toPrecision(digits);
  const [suffix, unit] = [["T", 1e12], ["B", 1e9], ["M", 1e6], ["k", 1e3]].find(([, unit]) => rounded >= unit) ?? ["", 1];
  return rounded < 1e15 ? `${+(rounded / unit).toPrecision(digits)}${suffix}` : formatFlops(value, digits);
}

function formatRough(value, digits = 3) {
  const rounded = +value.toPrecision(digits);
  if (rounded < 1e-4) return rounded.toExponential();
  return rounded < 1e6 ? rounded.toLocaleString("en-US", { maximumSignificantDigits: digits }) : formatSize(rounded);
}

const formatDollars = (value) => `$${value >= 0.01 && value < 100 ? value.toFixed(2) : formatRough(value)}`;

function formatDuration(days) {
  const [count, unit] = days >= 1 ? [days, "days"] : days >= 1 / 24 ? [days * 24, "hours"] : [days * 1440, "minutes"];
  return `${formatRough(count)} ${unit}`;
}
