// The page draws what the server has stored, plus the one turn that is being written.
const $ = (id) => document.getElementById(id);
const path = () => `chats/${encodeURIComponent(location.hash.slice(1))}`;
let shown = { turns: [], pending: [], more: false };
let running = null; // the AbortController of the turn that is being written
let editing = null; // the id of the turn that the composer will replace

// Strings become text nodes, so nothing that a user, model or tool wrote is read as HTML.
function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}
const button = (label, onclick, more) => el("button", { onclick, ...more }, label);

async function api(method, url, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(`api/${url}`, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The request failed (${response.status}).`);
}
const get = async (url) => (await api("GET", url)).json();
addEventListener("unhandledrejection", ({ reason }) => ($("error").textContent = reason.message));

// EventSource cannot POST, so read the events from a fetch.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.type === "error") throw new Error(event.detail);
      if (event.type === "done") return;
      yield event;
    }
  }
  throw new Error("The reply broke off.");
}

function drawEvent(answer, event) {
  const card = [...answer.children].find((node) => event.id && node.callId === event.id);
  if (event.type === "text") {
    if (answer.lastChild?.className !== "text") answer.append(el("p", { className: "text" }));
    answer.lastChild.append(event.text);
  } else if (event.type === "tool_call" && !card) {
    const call = el("code", {}, el("b", {}, event.name), ` ${JSON.stringify(event.arguments)}`);
    answer.append(el("div", { className: "tool", callId: event.id }, call, el("p", {}, "…")));
  } else if (event.type === "tool_result" && card) {
    card.className = event.is_error ? "tool failed" : "tool done";
    card.lastChild.replaceChildren(event.result);
  }
}

function drawTurn(turn) {
  const answer = el("div", { className: "answer" });
  for (const event of turn.events) drawEvent(answer, event);
  const node = el("article", {}, el("p", { className: "question" }, turn.question), answer);
  if (!turn.id) return node;

  const pending = turn === shown.turns.at(-1) ? shown.pending : [];
  for (const call of pending) {
    drawEvent(answer, { type: "tool_call", ...call });
    const card = [...answer.children].find((each) => each.callId === call.id);
    const decide = (yes) => () => run("answers", { [call.id]: yes }, turn, turn);
    card.className = "tool waiting";
    card.lastChild.replaceChildren(
      button("Approve", decide(true), { className: "primary" }), button("Decline", decide(false)));
  }
  const thumb = (rating, icon, ariaLabel) =>
    button(icon, async () => {
      const chosen = turn.rating === rating ? null : rating;
      await api("PUT", `${path()}/turns/${turn.id}/rating`, { rating: chosen });
      turn.rating = chosen;
      node.replaceWith(drawTurn(turn));
    }, { ariaLabel, ariaPressed: turn.rating === rating, className: "thumb" });
  const status = pending.length ? "waiting for approval" : turn.status !== "complete" && turn.status;
  const time = turn.time && new Date(turn.time).toLocaleTimeString([], { timeStyle: "short" });
  node.append(el("div", { className: "actions" },
    !pending.length && thumb("up", "👍", "Good answer"),
    !pending.length && thumb("down", "👎", "Bad answer"),
    button("Edit", () => compose(turn.question, turn.id)),
    turn === shown.turns.at(-1) && button("Regenerate", () => ask(turn.question, turn.id)),
    el("span", {}, [status, time].filter(Boolean).join(" · "))));
  return node;
}

function draw(turns = shown.turns) {
  const earlier = shown.more && button("Show earlier messages", async () => {
    const page = await get(`${path()}?before=${shown.turns[0].id}`);
    shown = { ...shown, more: page.more, turns: [...page.turns, ...shown.turns] };
    draw();
  });
  $("turns").replaceChildren(...[earlier, ...turns.map(drawTurn)].filter(Boolean));
}

async function load() {
  const chat = location.hash;
  const [chats, transcript] = await Promise.all([get("chats"), get(path())]);
  if (chat !== location.hash) return; // the user has moved on
  const current = chats.find(({ name }) => `#${name}` === chat);
  $("chats").replaceChildren(...chats.map((each) =>
    el("a", { href: `#${each.name}`, ariaCurrent: each === current }, each.title)));
  $("title").textContent = current?.title ?? "Shop support";
  $("rename").hidden = $("delete").hidden = !current;
  shown = transcript;
  if (!running) draw();
}

function setRunning(controller) {
  running = controller;
  $("stop").hidden = !($("send").hidden = $("turns").ariaBusy = !!running);
  if (running) for (const each of $("turns").querySelectorAll("button")) each.disabled = true;
  else draw();
}

// Streams `live` onto the page, in the place of `from` and all later turns if that is given.
async function run(action, body, live, from) {
  const chat = location.hash, url = path(), before = JSON.stringify(shown.turns.at(-1));
  const kept = from ? shown.turns.slice(0, shown.turns.indexOf(from)) : shown.turns;
  const stored = async () => JSON.stringify((await get(url)).turns.at(-1)) !== before;
  draw([...kept, { ...live, id: null }]);
  $("error").textContent = "";
  $("scroll").scrollTop = 0; // the end: the column is reversed
  setRunning(new AbortController());
  const answer = $("turns").lastChild.lastChild;
  try {
    const response = await api("POST", `${url}/${action}`, body, running.signal);
    for await (const event of eventsOf(response)) drawEvent(answer, event);
  } catch (error) {
    if (!running.signal.aborted) $("error").textContent = error.message;
    // Hanging up gets no reply, so give the server a moment to store what was written.
    for (let tries = running.signal.aborted ? 20 : 0; tries && !(await stored()); tries--)
      await new Promise((resolve) => setTimeout(resolve, 100));
    const lost = body.text && !(await stored().catch(() => false));
    if (lost && chat === location.hash && !$("text").value) compose(body.text, body.replace);
  } finally {
    await load().finally(() => setRunning(null));
  }
}

const ask = (text, replace) => run("turns", { text, replace }, { question: text, events: [] },
  shown.turns.find(({ id }) => id === replace));

function compose(text = "", replace = null) {
  $("text").value = text;
  $("editing").hidden = !(editing = replace);
  $("text").focus();
}

function open() {
  if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
  running?.abort();
  document.body.classList.remove("menu");
  $("error").textContent = "";
  compose();
  return load();
}

async function erase(question, url) {
  if (!confirm(question)) return;
  await api("DELETE", url);
  location.hash = "";
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const [text, replace] = [$("text").value, editing];
  if (running) return;
  compose();
  ask(text, replace);
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("rename").onclick = async () => {
  const title = prompt("Title", $("title").textContent);
  if (title) await api("PUT", `${path()}/title`, { title }).then(load);
};
$("stop").onclick = () => running.abort();
$("cancel").onclick = () => compose();
$("new").onclick = () => (location.hash = "");
$("delete").onclick = () => erase("Delete this chat?", path());
$("forget").onclick = () => erase("Delete all your chats? This cannot be undone.", "me");
addEventListener("click", ({ target }) => document.body.classList.toggle("menu", target === $("menu")));
onhashchange = open;
open();
