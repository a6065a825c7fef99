// Times as people write them.

/**
 * As a player shows it, with tenths if there are any: 2:05, 0:01.5 or 1:02:30.
 * @param {number} seconds
 */
export function clockTime(seconds) {
  const tenths = Math.round(seconds * 10);
  const whole = Math.floor(tenths / 10);
  const twoDigits = (/** @type {number} */ number) => String(number).padStart(2, "0");
  const hours = Math.floor(whole / 3600);
  const minutes = Math.floor(whole / 60) % 60;
  const start = hours ? `${hours}:${twoDigits(minutes)}` : minutes;
  return `${start}:${twoDigits(whole % 60)}${tenths % 10 ? `.${tenths % 10}` : ""}`;
}

/**
 * Takes seconds, minutes:seconds, or hours:minutes:seconds. Anything else gives NaN.
 * @param {string} typed
 */
export function readTime(typed) {
  const text = typed.trim().replace(",", ".").replace(/\s*s$/, "");
  if (!/^\d+(:\d{1,2}){0,2}(\.\d+)?$/.test(text)) return Number.NaN;
  return text.split(":").reduce((seconds, field) => 60 * seconds + Number(field), 0);
}

mull.clockTime = clockTime;
