// Draws groups and episodes. Whatever a run wrote enters the page as a text node, never as markup.

function el(name, ...children) {
  const [tag, ...classes] = name.split("."), node = document.createElement(tag);
  node.className = classes.join(" ");
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const set = Object.assign;
const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
const number = (value) => (value == null ? "–" : String(+value.toFixed(3)).replace("-", "−"));
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const direction = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "muted");

// By the verifier's verdict where it gave one. A reward between 0 and 1 is neither right nor wrong.
function tone({ reward, correct }) {
  if (reward === null) return "unscored";
  return (correct ?? reward >= 1) ? "right" : correct === false || reward <= 0 ? "wrong" : "partly";
}

// With what was searched for, and what was cut, picked out.
function marked(text, search) {
  const wanted = search.replace(/[.*+?^${}()|[\]\\]/g, "\\$&") || "(?!)";
  return String(text ?? "").split(/(⟦[\d,]+ \w+ cut⟧)/).map((piece, place) => {
    if (place % 2) return el("span.cut", piece);
    return piece.split(new RegExp(`(${wanted})`, "i")).map((part, odd) => (odd % 2 ? el("mark", part) : part));
  });
}

function spoken(text, search) {
  if (!text) return el("span.muted", "(empty)");
  const end = /^[^]*(<\/think>|\[\/THINK\])/.exec(text)?.[0].length ?? 0;
  return [end && el("span.thought", marked(text.slice(0, end), search)), marked(text.slice(end), search)];
}

function said(role, text, search) {
  return el("div.said", el("div.label", role), el("pre", marked(text, search)));
}

// The question is the last message. Long ones before it are folded, unless they hold what is searched for.
function prompt(messages, search) {
  return el("div.prompt.card", messages.map(({ role, text }, place) => {
    const message = said(role, text, search), lines = text.split("\n").length;
    if (place === messages.length - 1 || (text.length <= 300 && lines <= 4)) return message;
    const fold = el("details", el("summary.muted", `${role}: ${text.slice(0, 80)}… (${count(text.length, "character")})`), message);
    return set(fold, { open: !!message.querySelector("mark") });
  }));
}

const heard = (messages, search) => (messages ?? []).map(({ role, text }) => said(role, text, search));

// Changes only what differs, so that a button under the pointer or with the focus stays the same button.
function patch(parent, nodes) {
  nodes.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) return parent.append(node);
    if (old.nodeName !== node.nodeName) return old.replaceWith(node);
    if (old.nodeType === Node.TEXT_NODE) return void (old.data !== node.data && (old.data = node.data));
    for (const name of old.getAttributeNames()) if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    old.onclick = node.onclick;
    patch(old, [...node.childNodes]);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function toolCalls(text, search) {
  const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const tool = (name, lines) => el("div.tool", el("b", marked(name, search)), el("pre", marked(lines, search)));
  try {
    return JSON.parse(text).map(({ name, arguments: given }) => {
      const named = Object.entries(typeof given === "string" ? JSON.parse(given) : given);
      return tool(name, named.map(([key, value]) => `${key}: ${plain(value)}`).join("\n"));
    });
  } catch {
    return tool("tool calls", text); // cut short, or not JSON
  }
}

function turn(call, previous, turns, search) {
  const skipped = call.number - (previous?.number ?? -1) - 1;
  const origin = call.continues < 0 ? "new conversation" : `after turn ${call.continues + 1}`;
  const notes = [
    turns > 1 && `turn ${call.number + 1}`, (turns < 2 || call.role !== "policy") && call.role,
    call.continues !== call.number - 1 && origin, call.tokens && count(call.tokens, "token"),
  ];
  const label = el("div.label", el("span", notes.filter(Boolean).join(" · ")), [
    call.finish === "length" && el("span.warn", "cut off"),
    call.reward && el(`span.${direction(call.reward)}`, signed(call.reward)),
    call.trained && turns > 1 && call.advantage != null && el("span", `advantage ${signed(call.advantage)}`),
    call.trained && el("span.loss", "trained"),
  ]);
  const text = (call.text || !call.tool_calls) && el("pre", el("span.sampled", spoken(call.text, search)));
  const tools = call.tool_calls && toolCalls(call.tool_calls, search);
  return [
    skipped > 0 && el("div.cut", `⟦${count(skipped, "turn")} cut⟧`),
    heard(call.inputs, search),
    el(call.trained ? "div.turn.trained" : "div.turn", label, text, tools),
  ];
}

function card(episode, search) {
  const { reward, advantage, status, calls, parts, turns } = episode, verdict = tone(episode);
  const credited = advantage != null && ["trained", "no_signal"].includes(episode.fate);
  const fact = (name, text) => text && el("div", el("span.muted", `${name} `), marked(text, search));
  const head = el(
    "header",
    el("b.reward", reward === null ? "unscored" : number(reward)),
    credited && el("span.muted", "advantage ", el(`span.${direction(advantage)}`, signed(advantage))),
    el("span.tags", status !== "ok" && status !== episode.fate && el("span.tag.warn", status), [
      set(el("span.tag", episode.fate), { title: "fate" }),
    ]),
  );
  const why = el("div.why", [
    episode.reason && el("div.reason", marked(episode.reason, search)),
    fact("answer", episode.extracted),
    fact("ending", episode.ending),
    el("div.parts", Object.entries(parts).map(([name, value]) => el("span", `${name} `, el("b", number(value))))),
  ]);
  return el(`article.episode.${verdict}`, head, why.textContent && why, el("div.turns", [
    heard(episode.prompt, search),
    calls.map((call, place) => turn(call, calls[place - 1], turns, search)),
    heard(episode.last, search),
    episode.response && said("response", episode.response, search),
  ]));
}

// A mark for each rollout, filled as far as its reward goes.
function dots(group) {
  return el("span.dots", group.episodes.slice(0, 16).map((episode) => {
    const mark = el(`i.${tone(episode)}`), level = episode.correct ? 1 : (episode.reward ?? 0);
    mark.style.setProperty("--level", `${level * 100}%`);
    return mark;
  }));
}

// What sets a prompt apart from its neighbours: many start with the same instructions.
function distinct(text, others) {
  let shared = others.some((other) => other !== text) ? text.length : 0;
  for (const other of others) while (shared && !other.startsWith(text.slice(0, shared))) shared >>= 1;
  while (shared < text.length && shared && others.every((other) => other[shared] === text[shared])) shared++;
  return shared > 30 ? `…${text.slice(text.slice(0, shared).search(/\S*$/))}` : text;
}
