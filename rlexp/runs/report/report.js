// The reader: filters, the list of groups and the open one. Its state is in the address, so a place can be shared.

const $ = (id) => document.getElementById(id);
const source = $("data") ? new Sample(JSON.parse($("data").textContent)) : new Server();
const FILTERS = ["search", "steps", "env", "fate", "ending", "outcome"];
const STEPS_HELP = "Write the steps as 12, 5-20 or 100-.";
const ROW = 54; // pixels, as in report.css
const MOST_ROWS = 300_000; // a browser draws nothing taller
const place = (group) => group.step * 1e12 + group.episodes[0].offset;
const minus = (value) => (value === null ? null : -value);
// Ascending. What has no value goes last.
const GROUP_ORDERS = {
  "Newest first": (group) => -place(group),
  "Oldest first": place,
  "Highest reward": (group) => minus(stats(group).reward),
  "Lowest reward": (group) => stats(group).reward,
  "Widest spread": (group) => -stats(group).spread,
  Longest: (group) => -stats(group).tokens,
  Shortest: (group) => stats(group).tokens,
};
const PAIR_ORDERS = { "Most improved": (pair) => minus(change(pair)), "Most worsened": change };

const all = new Index(source);
const previews = new WeakMap(); // group → its last message
const addressed = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
let state = addressed();
let sought = state.open; // the row that an address names, until it has been scrolled to
let found = null; // the Index of the search
let items = []; // the list: groups, or held-out tasks with their `history`
let drawn = []; // what the open item was drawn from
let stepped = false; // an evaluation has no steps to speak of

const modeOf = (group) => (group.log.startsWith("rolled_back") ? "undone" : group.split);
const groupsOf = (item) => (item.history ? [item.history[0], item.history.at(-1)] : [item]);

// The first and the last step that the filter keeps, or null if it cannot be read.
function stepRange() {
  const typed = (state.mode !== "pairs" && state.steps) || "";
  const [whole, first, dash, last] = /^\s*(\d*)\s*(?:(-|–|\.\.|:|to)\s*(\d*))?\s*$/i.exec(typed) ?? [];
  return whole === undefined ? null : [+(first || 0), +((dash ? last : first) || Infinity)];
}

// A test of one episode against the filters.
function filter() {
  const [low, high] = stepRange() ?? [1, 0], { env, fate, ending, outcome } = state;
  const spread = (group) => (stats(group).spread ? "mixed" : stats(group).reward !== null && "flat");
  return (group, episode) =>
    group.step >= low && group.step <= high && (!env || group.env === env) &&
    (!fate || episode.fate === fate) && (!ending || episode.status === ending) &&
    (!outcome || outcome === tone(episode) || outcome === spread(group)) &&
    (!found || found.has(group, episode));
}

function offer(id, values) {
  const known = new Set([...$(id).options].map((option) => option.value));
  for (const value of new Set([...values, state[id]])) {
    if (value && !known.has(value)) $(id).add(new Option(value, value));
  }
}

function drawControls(groups, modes) {
  const seen = { env: new Set(), fate: new Set(), ending: new Set() };
  for (const group of groups) {
    seen.env.add(group.env);
    for (const { fate, status } of group.episodes) {
      seen.fate.add(fate);
      seen.ending.add(status);
    }
  }
  for (const id in seen) offer(id, seen[id]);
  $("env").hidden = $("env").length < 3 && !state.env;
  stepped = groups.some((group) => group.step);
  $("steps").hidden = state.mode === "pairs" || !stepped;
  $("modes").hidden = Object.values(modes).filter((mode) => mode.length).length < 2;
  for (const id of FILTERS) if ($(id).value !== (state[id] ?? "")) $(id).value = state[id] ?? "";
  $("steps").setCustomValidity(stepRange() ? "" : STEPS_HELP);
  $("clear").hidden = !FILTERS.some((id) => state[id]);
  for (const button of $("modes").children) {
    button.hidden = !modes[button.dataset.mode].length;
    button.setAttribute("aria-pressed", button.dataset.mode === state.mode);
  }
}

function coverage(held) {
  const total = source.data?.total;
  if (all.left) return `${count(held, "episode")} so far. Reading older ones…`;
  if (held < 2 && (source.live || held === total)) return "";
  if (source.live || held === total) return `All ${count(held, "episode")}.`;
  return `A sample of ${held.toLocaleString("en")} of ${count(total, "episode")}: whole groups spread over the run, ` +
    "held-out tasks at their first and last evaluation with the most worsened first, and some of every fate. rlexp view shows them all.";
}

function ordered(candidates) {
  const orders = state.mode === "pairs" ? PAIR_ORDERS : GROUP_ORDERS, names = Object.keys(orders);
  if ($("sort").options[0]?.value !== names[0]) $("sort").replaceChildren(...names.map((name) => new Option(name)));
  const name = names.includes(state.sort) ? state.sort : names[0];
  if ($("sort").value !== name) $("sort").value = name;
  const keyed = candidates.map((item) => [orders[name](item) ?? Number.MAX_VALUE, -place(groupsOf(item)[0]), item]);
  return keyed.sort((a, b) => a[0] - b[0] || a[1] - b[1]).map((entry) => entry[2]);
}

function refresh() {
  const groups = all.groups(), of = (mode) => groups.filter((group) => modeOf(group) === mode);
  const modes = { train: of("train"), eval: of("eval"), pairs: pairs(groups), undone: of("undone") };
  if (!modes[state.mode]?.length && !(all.left && state.mode in modes)) {
    state.mode = Object.keys(modes).find((mode) => modes[mode].length);
  }
  drawControls(groups, modes);
  const passes = filter(), candidates = modes[state.mode] ?? [];
  const top = Math.floor($("list").scrollTop / ROW), anchor = $("list").scrollTop ? items[top]?.key : null;
  items = ordered(candidates.filter((item) => groupsOf(item).some((g) => g.episodes.some((e) => passes(g, e)))));
  const held = groups.reduce((sum, group) => sum + group.episodes.length, 0);
  $("coverage").textContent = coverage(held);
  $("so-far").textContent = all.left ? "" : `${count(source.data?.total ?? held, "episode")} so far`;
  $("count").textContent = tally(candidates.length);
  $("rows").style.height = `${Math.min(items.length, MOST_ROWS) * ROW}px`;
  const moved = items.findIndex((item) => item.key === anchor); // new rows must not push the reader's away
  if (moved >= 0) $("list").scrollTop += (moved - top) * ROW;
  if (sought && reveal(items.findIndex((item) => item.key === sought))) sought = null;
  state.open ||= items[0]?.key;
  const opened = candidates.find((item) => item.key === state.open);
  if (opened) drawDetail(opened).catch(lost);
  else if (!drawn.length) $("detail").replaceChildren(el("p.muted", nothing(groups)));
  drawList();
}

function nothing(groups) {
  if (all.left || found?.left) return "Reading…";
  if (!stepRange()) return STEPS_HELP;
  if (!groups.length) return "There are no episodes to show.";
  return items.length ? "Choose from the list." : "Nothing matches.";
}

function tally(total) {
  const some = items.length < total ? `${items.length.toLocaleString("en")} of ` : "";
  const those = (sign) => items.filter((item) => Math.sign(change(item)) === sign).length;
  const sampled = source.data && all.groups().reduce((sum, group) => sum + group.episodes.length, 0) < source.data.total;
  const changes = () => `${count(total, "task")}${sampled ? " in this sample" : ""}: ${those(1)} better, ${those(-1)} worse`;
  const note = found?.left ? ", still searching…" : items.length > MOST_ROWS ? ". Filter to reach the last." : "";
  return some + (state.mode === "pairs" ? changes() : count(total, "group")) + note;
}

// Only the rows in sight exist.
function drawList() {
  const first = Math.max(Math.floor($("list").scrollTop / ROW) - 4, 0);
  const visible = items.slice(first, first + Math.ceil(innerHeight / ROW) + 8);
  const groups = visible.map((item) => groupsOf(item)[0]);
  const rows = visible.map((item, n) => {
    const group = groups[n], kin = groups.filter((other) => other.env === group.env && previews.get(other));
    const text = distinct(previews.get(group) ?? "", kin.map((other) => previews.get(other)));
    const row = el("div.row", el("div.line", summary(item)), el("div.preview", text.slice(0, 200) || group.task_id));
    row.style.top = `${(first + n) * ROW}px`;
    row.classList.toggle("open", item.key === state.open);
    row.dataset.key = item.key;
    return row;
  });
  patch($("rows"), rows);
  fetchPreviews(groups.filter((group) => !previews.has(group)));
}

function summary(item) {
  const [before, after] = groupsOf(item);
  if (after) return [dots(before), "→", dots(after), el(`b.${direction(change(item))}`, signed(change(item)))];
  const label = [stepped && `step ${item.step}`, !$("env").hidden && item.env].filter(Boolean).join(" ");
  return [label && el("span.muted.where", label), dots(item), el("b", number(stats(item).reward))];
}

let fetching = false;
async function fetchPreviews(groups) {
  if (fetching || !groups.length) return;
  fetching = true;
  const tries = await Promise.allSettled(groups.map(async (group) => {
    const { offset } = group.episodes[0], read = await source.read(group.log, [offset], true);
    previews.set(group, read[offset]?.prompt.at(-1)?.text ?? "");
  }));
  fetching = false;
  const failed = tries.find((one) => one.reason);
  if (failed) lost(failed.reason);
  else drawList();
}

async function cards(group) {
  const heads = [...group.episodes], read = await source.read(group.log, heads.map((head) => head.offset));
  const episodes = heads.filter((head) => read[head.offset]).map((head) => ({ ...head, ...read[head.offset] }));
  const messages = episodes[0]?.prompt ?? [], passes = filter();
  if (episodes.length) episodes[0].prompt = null;
  episodes.sort((a, b) => passes(group, b) - passes(group, a) || (b.reward ?? -1e300) - (a.reward ?? -1e300));
  const nodes = episodes.map((episode) => card(episode, state.search ?? ""));
  nodes.forEach((node, n) => node.classList.toggle("unmatched", !passes(group, episodes[n])));
  return { messages, grid: el("div.group", nodes) };
}

// A live run redraws this only when the open item itself has changed.
async function drawDetail(item) {
  const at = (step) => item.history.find((group) => String(group.step) === step);
  const groups = item.history ? groupsOf(item).map((end, n) => at(state[n ? "after" : "before"]) ?? end) : [item];
  if (item.history && !all.left) set(state, { before: String(groups[0].step), after: String(groups[1].step) });
  const passes = filter(), matches = groups.map((group) => group.episodes.map((e) => +passes(group, e)).join(""));
  const wanted = [item.key, state.search, ...matches, ...groups];
  if (wanted.length === drawn.length && wanted.every((part, n) => part === drawn[n])) return drawSteps(item, groups);
  drawn = wanted;
  const sides = await Promise.all(groups.map(cards)).catch((error) => {
    drawn = [];
    $("detail").replaceChildren(el("p.muted", "This cannot be read until rlexp view answers again."));
    throw error;
  });
  if (drawn !== wanted) return;
  const columns = () => el("div.pair", sides.map((side) => el("div", el("div.steps"), side.grid)));
  const body = item.history ? columns() : sides[0].grid;
  $("detail").replaceChildren(heading(item), prompt(sides[0].messages, state.search ?? ""), body);
  const asked = $("detail").querySelector(".prompt");
  asked.scrollTop = asked.lastChild?.offsetTop ?? 0;
  drawSteps(item, groups);
}

function heading(item) {
  const group = groupsOf(item)[0], key = `pair ${group.env} ${group.task_id}`, { reward, tokens } = stats(group);
  const facts = [
    stepped && `step ${group.step}`, count(group.episodes.length, "rollout"), `mean reward ${number(reward)}`,
    `mean tokens ${Math.round(tokens)}`,
  ].filter(Boolean).join(" · ");
  const paired = item.log === "eval" && pairs(all.groups()).some((pair) => pair.key === key);
  return el("div.heading", el("b", group.env), !item.history && el("span", facts), [
    paired && set(el("button", "Before and after"), { onclick: () => go({ mode: "pairs", open: key }) }),
    el("code.muted", `task ${group.task_id}`),
  ]);
}

function drawSteps(item, chosen) {
  $("detail").querySelectorAll(".steps").forEach((node, n) => {
    const side = n ? "after" : "before";
    patch(node, [el("b", n ? "After" : "Before"), ...item.history.map((group) => {
      const button = el("button", `step ${group.step}`, dots(group));
      button.title = `mean reward ${number(stats(group).reward)}`;
      button.setAttribute("aria-pressed", group === chosen[n]);
      return set(button, { onclick: () => go({ open: item.key, [side]: String(group.step) }) });
    })]);
  });
}

// Back undoes each visit, but not each letter that is typed or each row that a key passes.
function go(changes, isVisit = true) {
  if (changes.mode && changes.mode !== state.mode) changes = { ...unfiltered(), ...changes }; // they suit one list
  sought = null;
  const from = address();
  if (changes.open !== state.open) state.before = state.after = "";
  if (!changes.open) [state.open, drawn, $("list").scrollTop] = ["", [], 0];
  set(state, changes);
  if ((state.search ?? "") !== (found?.search ?? "")) startSearch();
  refresh();
  if (location.protocol !== "about:") { // a notebook's frame has no address
    if (isVisit && from !== address()) history.replaceState(null, "", from), history.pushState(null, "", address());
    else history.replaceState(null, "", address());
  }
  const past = $("coverage").getBoundingClientRect().top - $("controls").offsetHeight;
  if (past < 0) scrollBy(0, past);
}

const unfiltered = () => Object.fromEntries(FILTERS.map((id) => [id, ""]));
const address = () => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;

function reveal(row) {
  const list = $("list");
  if (items[row]) list.scrollTop = Math.min(Math.max(list.scrollTop, (row + 1) * ROW - list.clientHeight), row * ROW);
  return !!items[row];
}

function step(by) {
  const next = Math.max(items.findIndex((item) => item.key === state.open) + by, 0);
  if (reveal(next)) go({ open: items[next].key }, false);
}

function lost(error) {
  const isBack = !error && !$("lost").hidden;
  $("lost").hidden = !error;
  if (error) console.error(error);
  if (isBack) refresh();
}

// Repeats `work` for as long as the page is live: at once while it says that there is more, else every second.
async function keep(work, wanted = () => true) {
  while (wanted()) {
    let more = false;
    try {
      more = await work();
      lost(null);
    } catch (error) {
      lost(error);
    }
    if (!source.live) return;
    await new Promise((wake) => setTimeout(wake, more ? 0 : 1000));
  }
}

function follow(index) {
  const wanted = () => index === all || index === found;
  keep(async () => {
    if ((await index.advance()) && wanted()) refresh();
    return index.left > 0;
  }, wanted);
}

function startSearch() {
  found = state.search ? new Index(source, state.search) : null;
  if (found) follow(found);
}

const shown = {};
async function drawOverview() {
  const { parts, version } = await source.overview(shown.version);
  for (const [id, html] of Object.entries(parts)) {
    const parsed = set(document.createElement("template"), { innerHTML: html }); // the server has escaped all text
    if (shown[id] !== html) patch($(id), [...parsed.content.childNodes]);
  }
  set(shown, parts, { version });
  $("more").hidden = !shown["more-curves"];
  $("chosen").parentNode.hidden = !shown.chosen;
}

// The same fate may be in either split, so this opens the one that has it.
function showFate(fate) {
  const having = all.groups().filter((group) => group.episodes.some((episode) => episode.fate === fate));
  const group = having.find((one) => modeOf(one) === state.mode) ?? having[0];
  if (group) go({ fate, mode: modeOf(group) });
}

$("name").textContent = document.title;
for (const id of [...FILTERS, "sort"]) $(id).oninput = () => go({ [id]: $(id).value }, $(id).matches("select") || !state[id]);
$("clear").onclick = () => go(unfiltered());
$("modes").onclick = ({ target }) => target.dataset.mode && go({ mode: target.dataset.mode });
$("fates").onclick = ({ target }) => showFate(target.closest("[data-fate]")?.dataset.fate);
// Not on a click: a live run may replace the row between press and release.
$("rows").onmousedown = ({ target }) => target.closest(".row") && go({ open: target.closest(".row").dataset.key });
$("list").onscroll = onresize = drawList;
onpopstate = () => {
  [state, drawn] = [addressed(), []];
  sought = state.open;
  if ((state.search ?? "") !== (found?.search ?? "")) startSearch();
  refresh();
};
onkeydown = (event) => {
  if (event.target.matches("select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const toList = () => $("list").focus({ preventScroll: true });
  const letters = { j: () => step(1), k: () => step(-1), "/": () => $("search").focus() };
  const inList = { ArrowDown: letters.j, ArrowUp: letters.k, Enter: () => $("detail").focus() };
  const others = event.target === $("list") ? inList : { Escape: toList };
  const action = (event.target.matches("input") ? { Enter: toList, ArrowDown: toList } : { ...letters, ...others })[event.key];
  if (!action) return;
  event.preventDefault();
  action();
};
follow(all);
startSearch();
keep(drawOverview);
