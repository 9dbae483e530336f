"use strict";

const $ = (id) => document.getElementById(id);
const bytesOf = new WeakMap(); // a character's element, to the bytes that make it
let shape, chosen, writing;

function tell(message, hasFailed = false) {
  $("status").textContent = message;
  $("status").classList.toggle("failed", hasFailed);
}

function choose(character) {
  if (!bytesOf.has(character)) return;
  chosen?.classList.remove("chosen");
  (chosen = character).classList.add("chosen");
  $("byte").textContent = `Experts for ${JSON.stringify(character.textContent)}`;
  $("experts").replaceChildren();
  for (const { byte, experts } of bytesOf.get(character)) {
    const body = $("experts").createTBody();
    heading(body.insertRow(), `byte ${byte}, depth ${experts.length}`).colSpan = shape.top_k + 1;
    for (let depth = 0; depth < shape.max_depth; depth++) addPass(body.insertRow(), depth, experts[depth]);
  }
}

function heading(row, text) {
  return Object.assign(row.appendChild(document.createElement("th")), { textContent: text });
}

function addPass(row, depth, experts) {
  heading(row, `pass ${depth + 1}`);
  row.className = experts ? "taken" : "skipped";
  for (let rank = 0; rank < shape.top_k; rank++) {
    const tile = row.insertCell();
    if (!experts) continue;
    tile.textContent = experts[rank];
    tile.style.background = `hsl(${experts[rank] * 137.5} 70% 75%)`; // the golden angle keeps neighbours apart
  }
}

function addCharacter(text, bytes) {
  const character = Object.assign(document.createElement("span"), { textContent: text });
  const depth = Math.max(...bytes.map((each) => each.experts.length));
  character.style.setProperty("--depth", (depth - 1) / Math.max(1, shape.max_depth - 1));
  bytesOf.set(character, bytes);
  return $("text").appendChild(character);
}

async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield lines.map((line) => JSON.parse(line));
  }
}

async function write(order, signal) {
  const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
  const response = await fetch("write", { method: "POST", headers, body: JSON.stringify(order), signal });
  if (!response.ok) throw new Error(await response.text());
  $("text").replaceChildren(Object.assign(document.createElement("b"), { textContent: order.prompt }));
  let count = 0, passes = 0, unfinished = [];
  for await (const messages of batches(response)) {
    for (const message of messages) {
      if (message.error) throw new Error(message.error);
      if (message.max_depth) {
        shape = message;
        continue;
      }
      count += 1;
      passes += message.experts.length;
      unfinished.push(message);
      if (message.text) addCharacter(message.text, unfinished.splice(0));
    }
    if (!$("text").matches(":hover")) choose($("text").lastChild);
    if (count) tell(`${count} bytes, at a mean depth of ${(passes / count).toFixed(2)} out of ${shape.max_depth}.`);
  }
  if (count < order.length) throw new Error("The server stopped.");
}

$("order").addEventListener("submit", async (event) => {
  event.preventDefault();
  writing = new AbortController();
  [$("write").disabled, $("stop").disabled] = [true, false];
  const order = {
    prompt: $("prompt").value.toWellFormed(),
    length: $("length").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    guard: $("guard").checked,
  };
  try {
    await write(order, writing.signal);
  } catch (error) {
    if (!writing.signal.aborted) tell(error instanceof TypeError ? "The server can't be reached." : error.message, true);
  }
  [$("write").disabled, $("stop").disabled] = [false, true];
});
$("stop").addEventListener("click", () => writing.abort());
$("text").addEventListener("pointerover", (event) => choose(event.target));
$("text").addEventListener("keydown", ({ key }) => {
  if (key === "ArrowLeft") choose(chosen?.previousSibling);
  if (key === "ArrowRight") choose(chosen?.nextSibling);
});
