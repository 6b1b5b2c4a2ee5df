// Each chat has one state. Requests and clicks change the state of their own chat, and then call
// draw(), which shows the open one. So a late reply cannot land in another chat.
const $ = (id) => document.getElementById(id);
const OFFLINE = "We cannot reach the shop. Check your connection.";
const CHATS_PER_PAGE = 50;

const chats = new Map();
const sidebar = { chats: [], more: false, limit: CHATS_PER_PAGE, open: false };
let current;

function chatNamed(name) {
  if (!chats.has(name)) chats.set(name, {
    name,
    url: `chats/${encodeURIComponent(name)}`,
    turns: null, // what the server has stored, once it is loaded
    more: false, // whether there are earlier turns
    live: null, // while an answer is written: the turns to show, and the way to stop it
    draft: "",
    edit: null, // { id, text } while the box holds an earlier question, and not the draft
    sent: null, // a typed message, until it is known to be stored
    error: "",
    offline: false,
    scroll: 0,
  });
  return chats.get(name);
}

// Requests

async function api(method, url, body, signal = AbortSignal.timeout(20_000)) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(`api/${url}`, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const { message = "Something went wrong. Please try again." } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(message), { forCustomer: message, status: response.status });
}
const get = async (url) => (await api("GET", url)).json();

// EventSource cannot POST, so read the events from a fetch.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.type === "error") throw Object.assign(new Error(), { forCustomer: event.message });
      if (event.type === "done") return;
      yield event;
    }
  }
  throw new Error("The reply broke off.");
}

// The reads of one state take turns, so that an older reply never overwrites a newer one.
function refresh(state, read) {
  return (state.reading = Promise.resolve(state.reading).then(read).then(
    () => (state.offline = false),
    () => (state.offline = true),
  ).then(draw));
}

const loadSidebar = () => refresh(sidebar, async () => {
  Object.assign(sidebar, await get(`chats?limit=${sidebar.limit}`));
});

const load = (chat) => refresh(chat, async () => {
  const page = await get(chat.url);
  const overlap = chat.turns?.findIndex(({ id }) => id === page.turns[0]?.id);
  if (page.more && overlap > 0) chat.turns = [...chat.turns.slice(0, overlap), ...page.turns];
  else Object.assign(chat, page);
});

const loadEarlier = (chat, before) => refresh(chat, async () => {
  if (chat.turns[0]?.id !== before) return; // an earlier click has loaded them
  const page = await get(`${chat.url}?before=${before}`);
  Object.assign(chat, { more: page.more, turns: [...page.turns, ...chat.turns] });
});

async function attempt(chat, action) {
  chat.error = "";
  try {
    await action();
  } catch (error) {
    chat.error = error.forCustomer ?? OFFLINE;
  }
  draw();
}

// Turns

function applyEvent(turn, event) {
  const call = turn.calls.find(({ id }) => id === event.id);
  if (event.type === "text") {
    turn.answer += event.text;
  } else if (event.type === "tool_call" && !call) {
    turn.calls.push(event);
    if (turn.answer) turn.answer = `${turn.answer.trimEnd()}\n\n`;
  } else if (event.type === "tool_result" && call && call.state !== "declined") {
    Object.assign(call, { state: event.is_error ? "failed" : "done", result: event.result });
  }
}

// Streams an answer into `turn`, which is shown in the place of turn `from` and all later ones.
async function run(chat, action, body, turn, from) {
  const turns = chat.turns ?? [], controller = new AbortController();
  const kept = from ? turns.slice(0, turns.findIndex(({ id }) => id === from)) : turns;
  Object.assign(chat, { live: { turns: [...kept, turn], controller }, error: "" });
  draw();
  $("scroll").scrollTop = 0; // the end: the column is reversed
  try {
    const response = await api("POST", `${chat.url}/${action}`, body, controller.signal);
    for await (const event of eventsOf(response)) {
      applyEvent(turn, event);
      draw();
    }
    chat.sent = null;
  } catch (error) {
    // A call that another tab has answered is no failure: loading shows what became of it.
    const answeredElsewhere = action === "answers" && error.status === 409;
    if (!controller.signal.aborted && !answeredElsewhere) chat.error = error.forCustomer ?? OFFLINE;
  }
  await Promise.all([load(chat), loadSidebar()]);
  // Hanging up gets no reply, so give the server a moment to store what was written.
  const isStopping = () => controller.signal.aborted && !chat.offline &&
    JSON.stringify(chat.turns.at(-1)) === JSON.stringify(turns.at(-1));
  for (let tries = 30; tries && isStopping(); tries--) {
    await new Promise((resolve) => setTimeout(resolve, 100));
    await Promise.all([load(chat), loadSidebar()]);
  }
  chat.live = null;
  takeBackUnsent(chat);
}

// A message that the server did not store goes back in the box, ahead of anything typed since.
// An edit is an edit again, and the draft waits behind it.
function takeBackUnsent(chat) {
  const { sent } = chat, last = chat.turns?.at(-1);
  chat.sent = null;
  if (sent && !(last?.id !== sent.last && last?.question === sent.text)) {
    const canEdit = chat.turns?.some(({ id }) => id === sent.replace);
    if (canEdit) chat.edit = { id: sent.replace, text: sent.text };
    else chat.draft = [sent.text, chat.draft].filter(Boolean).join("\n");
  }
  draw();
}

// `last` tells the server how much of the chat this tab has seen.
const question = (chat, text, replace) => ({ text, replace, last: chat.turns?.at(-1)?.id });
const ask = (chat, body) =>
  run(chat, "turns", body, { question: body.text, answer: "", calls: [] }, body.replace);

function send(chat) {
  const text = chat.edit?.text ?? chat.draft;
  if (chat.live || chat.sent || !text.trim()) return;
  chat.sent = question(chat, text, chat.edit?.id);
  if (chat.edit) chat.edit = null;
  else chat.draft = "";
  ask(chat, chat.sent);
}

function decide(chat, turn, callId, approved) {
  const calls = structuredClone(turn.calls);
  calls.find(({ id }) => id === callId).state = approved ? "approved" : "declined";
  if (!calls.some(({ state }) => state === "waiting"))
    for (const call of calls) if (call.state === "approved") call.state = "started";
  run(chat, "answers", { [callId]: approved }, { ...turn, id: null, calls }, turn.id);
}

// Drawing

// Strings become text nodes, so nothing that a user, model or tool wrote is read as HTML.
function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}
const button = (label, onclick, more) => el("button", { onclick, ...more }, label);

// Each row is [drawing function, ...its data]. A row whose data is unchanged keeps its node, and
// with it the focus, the selection and the reader's place.
function drawRows(parent, rows) {
  const old = new Map([...parent.children].map((node) => [node.key, node]));
  const nodes = rows.filter(Boolean).map(([drawRow, ...data]) => {
    const key = JSON.stringify([drawRow.name, data]);
    return old.get(key) ?? Object.assign(drawRow(...data), { key });
  });
  for (const node of old.values()) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, at) => {
    if (parent.children[at] !== node) parent.insertBefore(node, parent.children[at] ?? null);
  });
}

const CALL_STATES = {
  waiting: "This needs your approval.",
  approved: "Approved. It goes ahead once you have answered the others.",
  declined: "Declined, so this was not done.",
  started: "Started. There is no result yet.",
  failed: "This did not work.",
};

function drawCall(turn, call) {
  const details = Object.entries(call.arguments).map(([name, value]) =>
    `${name} ${typeof value === "string" ? value : JSON.stringify(value)}`);
  const choice = (label, approved, className) =>
    button(label, () => decide(current, turn, call.id, approved), { className });
  return el("div", { className: `tool ${call.state}` },
    el("b", {}, call.name.replaceAll("_", " ")), details.join(", "),
    el("p", {}, call.state === "done" ? call.result : CALL_STATES[call.state]),
    call.state === "waiting" && el("div", {}, choice("Approve", true, "primary"), choice("Decline", false, "")));
}

function drawTurn(turn, isLast) {
  const node = el("article", {}, el("p", { className: "question" }, turn.question),
    el("div", { className: "answer" }, ...turn.calls.map((call) => drawCall(turn, call)),
      turn.answer && el("p", { className: "text" }, turn.answer)));
  if (!turn.id) return node;

  const chat = current;
  const rate = (rating, label, ariaLabel) => button(label, () => attempt(chat, async () => {
    const chosen = turn.rating === rating ? null : rating;
    await api("PUT", `${chat.url}/turns/${turn.id}/rating`, { rating: chosen });
    await refresh(chat, () => {
      chat.turns = chat.turns.map((each) => (each.id === turn.id ? { ...each, rating: chosen } : each));
    });
  }), { id: `${rating}-${turn.id}`, ariaLabel, ariaPressed: turn.rating === rating });
  const isWaiting = turn.calls.some(({ state }) => state === "waiting");
  const interrupted = isLast ? "no answer yet" : "no answer";
  const status = isWaiting ? "waiting for you" : { stopped: "stopped", interrupted }[turn.status];
  const time = turn.time && new Date(turn.time).toLocaleTimeString([], { timeStyle: "short" });
  node.append(el("div", { className: "actions" },
    turn.answer && rate("up", "Good", "Good answer"),
    turn.answer && rate("down", "Bad", "Bad answer"),
    button("Edit", () => setEdit({ id: turn.id, text: turn.question })),
    isLast && button("Regenerate", () => ask(chat, question(chat, turn.question, turn.id))),
    el("span", {}, [status, time].filter(Boolean).join(" · "))));
  return node;
}

const drawHint = (text) => el("p", { className: "hint" }, text);
const drawEarlier = (before) =>
  button("Show earlier messages", () => loadEarlier(current, before), { id: "earlier" });
const drawOlderChats = () => button("Show older chats", () => {
  sidebar.limit = sidebar.chats.length + CHATS_PER_PAGE;
  loadSidebar();
});
function drawLink({ name, title }, ariaCurrent) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(name);
  };
  return el("a", { id: `chat-${name}`, href: `#${encodeURIComponent(name)}`, ariaCurrent, onclick }, title);
}

function draw() {
  const chat = current, focused = document.activeElement, wasInSidebar = $("chats").contains(focused);
  const listed = (name) => sidebar.chats.find((each) => each.name === name);
  const unlisted = [...chats.values()]
    .filter((each) => !listed(each.name) && (each.sent || (each.draft && each !== chat)))
    .map(({ name, sent, draft }) => ({ name, title: sent?.text ?? `Draft: ${draft}` }));
  drawRows($("chats"), [
    ...[...unlisted, ...sidebar.chats].map((each) => [drawLink, each, each.name === chat.name]),
    sidebar.more && [drawOlderChats],
  ]);
  document.body.classList.toggle("menu", sidebar.open);
  $("main").inert = $("menu").ariaExpanded = sidebar.open;

  const turns = chat.live?.turns ?? chat.turns ?? [];
  drawRows($("turns"), [
    !turns.length && [drawHint, chat.turns ? "Ask where an order is, or ask for a refund." : "Loading…"],
    chat.more && turns[0]?.id && [drawEarlier, turns[0].id],
    ...turns.map((turn) => [drawTurn, turn, turn === turns.at(-1)]),
  ]);
  for (const each of $("turns").querySelectorAll("button")) each.disabled = !!(chat.live || chat.edit);
  $("title").textContent = listed(chat.name)?.title ?? "Shop support";
  $("rename").hidden = $("delete").hidden = !chat.turns?.length;
  $("send").hidden = $("delete").disabled = $("turns").ariaBusy = !!chat.live;
  $("stop").hidden = !chat.live;
  $("editing").hidden = !chat.edit;
  const error = chat.error || (chat.offline || sidebar.offline ? OFFLINE : "");
  if ($("error").textContent !== error) $("error").textContent = error;
  const text = chat.edit?.text ?? chat.draft;
  if ($("text").value !== text) $("text").value = text;

  // When the focused control goes away, the keyboard carries on from the nearest thing.
  const isUsable = (node) => node?.checkVisibility() && !node.disabled;
  if (!isUsable(focused))
    [$(focused.id), $(wasInSidebar ? "chats" : "scroll")].find(isUsable)?.focus({ preventScroll: true });
}

// Controls

function open() {
  if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
  if (current) current.scroll = $("scroll").scrollTop;
  current = chatNamed(decodeURIComponent(location.hash.slice(1)));
  showSidebar(false);
  $("scroll").scrollTop = current.scroll;
  load(current);
  loadSidebar();
}

function go(name = crypto.randomUUID()) {
  history.pushState(null, "", `#${encodeURIComponent(name)}`);
  open();
}

function showSidebar(show) {
  const changed = sidebar.open !== show;
  sidebar.open = show;
  draw();
  if (changed) $(show ? "new" : "menu").focus();
}

function setEdit(edit) {
  current.edit = edit;
  draw();
  $("text").focus();
}

function erase(warning, url, erased) {
  if (!confirm(warning)) return;
  attempt(current, async () => {
    await api("DELETE", url);
    for (const chat of erased) {
      chat.live?.controller.abort();
      chats.delete(chat.name);
    }
    if (erased.includes(current)) go();
    else loadSidebar();
  });
}

$("text").oninput = ({ target }) => {
  if (current.edit) current.edit.text = target.value;
  else current.draft = target.value;
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send(current);
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  $("text").focus();
  send(current);
};
$("rename").onclick = () => {
  const { url } = current, title = prompt("Title", $("title").textContent);
  if (title) attempt(current, () => api("PUT", `${url}/title`, { title }).then(loadSidebar));
};
$("stop").onclick = () => current.live.controller.abort();
$("cancel").onclick = () => setEdit(null);
$("new").onclick = () => {
  go();
  $("text").focus();
};
$("delete").onclick = () => erase("Delete this chat?", current.url, [current]);
$("forget").onclick = () => erase("Delete all your chats? This cannot be undone.", "me", [...chats.values()]);
$("menu").onclick = () => showSidebar(true);
$("backdrop").onclick = matchMedia("(width < 44rem)").onchange = () => showSidebar(false);
addEventListener("keydown", ({ key }) => key === "Escape" && showSidebar(false));
addEventListener("hashchange", open);

// The second click of a double click would press whatever has taken the first button's place.
addEventListener("click", (event) => {
  if (event.detail < 2) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

// Another tab may finish an unfinished turn, and a broken link may come back.
(async function poll() {
  if (current && !document.hidden) {
    const isUnfinished = !current.live && current.turns?.at(-1)?.status === "interrupted";
    if (current.offline || isUnfinished) await load(current);
    if (sidebar.offline) await loadSidebar();
  }
  setTimeout(poll, 1500);
})();

// What was typed outlives a reload of this tab.
addEventListener("pagehide", () => {
  const typed = [...chats.values()].map(({ name, draft, edit, sent }) => ({ name, draft, edit, sent }));
  sessionStorage.typed = JSON.stringify(typed);
});
for (const typed of JSON.parse(sessionStorage.typed ?? "[]")) {
  const chat = Object.assign(chatNamed(typed.name), typed);
  if (chat.sent) load(chat).then(() => takeBackUnsent(chat));
}
sessionStorage.removeItem("typed");
open();
