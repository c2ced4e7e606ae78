// Where episodes come from: the sample in this page, or `rlexp view`. An episode is known by its log and offset.

const HEAD = ["offset", "step", "env", "split", "task_id", "group_id", "status", "fate", "reward", "correct", "tokens"];

class Sample {
  live = false;

  constructor(data) {
    this.data = data;
  }

  async overview() {
    return { parts: this.data.overview };
  }

  async scan(cursors, search) {
    const found = Object.entries(this.data.heads).map(([log, heads]) => {
      return [log, { heads: search ? this.matching(log, heads, search.toLowerCase()) : heads, left: 0 }];
    });
    return Object.fromEntries(found);
  }

  matching(log, heads, search) {
    const prompts = new Map();
    return heads.filter(([offset, step, env, , task, group]) => {
      const episode = this.data.episodes[log][offset], key = `${step} ${env} ${group}`;
      if (!prompts.has(key)) prompts.set(key, episode.prompt);
      const texts = [episode.response, episode.reason, episode.extracted, episode.ending];
      const heard = [episode.prompt ?? prompts.get(key), episode.last ?? [], episode.calls.map((call) => call.inputs ?? [])];
      texts.push(...heard.flat(2).map((message) => message.text));
      texts.push(...episode.calls.flatMap((call) => [call.text, call.tool_calls]));
      return String(task).toLowerCase() === search || texts.some((text) => text && String(text).toLowerCase().includes(search));
    });
  }

  async read(log) {
    return this.data.episodes[log];
  }
}

class Server {
  live = true;

  async ask(path, question) {
    const headers = { "X-Run": document.getElementById("name").dataset.run };
    const options = { method: "POST", headers, body: JSON.stringify(question), signal: AbortSignal.timeout(60_000) };
    const reply = await fetch(path, options);
    if (reply.status === 409) { // this port now serves another run
      history.replaceState(null, "", location.pathname);
      location.reload();
    }
    if (!reply.ok) throw new Error(await reply.text());
    return reply.json();
  }

  overview = (seen) => this.ask("overview", { seen });
  scan = (cursors, search) => this.ask("scan", { cursors, search });
  read = (log, offsets, brief = false) => this.ask("read", { log, offsets, brief });
}

// The episodes that hold a text, or all of them, in their groups. Each `advance` finds more.
class Index {
  cursors = {};
  logs = new Map(); // log → key → group
  left = Infinity;

  constructor(source, search = "") {
    Object.assign(this, { source, search });
  }

  // Returns whether anything changed.
  async advance() {
    const found = await this.source.scan(this.cursors, this.search), before = this.left;
    const stale = [...this.logs.keys()].filter((log) => !found[log] || found[log].reset);
    for (const log of stale) this.logs.delete(log);
    this.cursors = {};
    this.left = 0;
    for (const [log, { heads, cursor, left }] of Object.entries(found)) {
      if (!this.logs.has(log)) this.logs.set(log, new Map());
      for (const head of heads) this.add(log, head);
      this.cursors[log] = cursor;
      this.left += left;
    }
    return stale.length > 0 || this.left !== before || Object.values(found).some((log) => log.heads.length);
  }

  add(log, values) {
    const episode = {}, groups = this.logs.get(log);
    HEAD.forEach((name, place) => (episode[name] = values[place]));
    const { step, env, split, task_id, group_id, offset } = episode, key = `${log} ${step} ${env} ${group_id}`;
    if (!groups.has(key)) groups.set(key, { key, log, step, env, split, task_id, group_id, episodes: [] });
    const group = groups.get(key), episodes = group.episodes;
    episodes.push(episode);
    if (episodes.at(-2)?.offset > offset) episodes.sort((a, b) => a.offset - b.offset);
    group.stats = null;
  }

  groups() {
    return [...this.logs.values()].flatMap((groups) => [...groups.values()]);
  }

  has(group, episode) {
    return !!this.logs.get(group.log)?.get(group.key)?.episodes.some((one) => one.offset === episode.offset);
  }
}

function stats(group) {
  if (!group.stats) {
    const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
    const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
    const extreme = (pick) => rewards.reduce((a, b) => pick(a, b), rewards[0] ?? 0);
    const tokens = mean(group.episodes.map((episode) => episode.tokens));
    group.stats = { reward: mean(rewards), spread: extreme(Math.max) - extreme(Math.min), tokens };
  }
  return group.stats;
}

// Each held-out task that was evaluated more than once, with its groups in order of step.
function pairs(groups) {
  const tasks = new Map();
  for (const group of groups.filter((one) => one.log === "eval").sort((a, b) => a.step - b.step)) {
    const key = `pair ${group.env} ${group.task_id}`;
    if (!tasks.has(key)) tasks.set(key, { key, history: [] });
    tasks.get(key).history.push(group);
  }
  return [...tasks.values()].filter(({ history }) => history[0].step < history.at(-1).step);
}

function change({ history }) {
  const [before, after] = [history[0], history.at(-1)].map((group) => stats(group).reward);
  return before === null || after === null ? null : after - before;
}
