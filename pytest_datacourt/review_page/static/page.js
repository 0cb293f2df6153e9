// The state, requests and keyboard shortcuts of the review page. view.js renders it.

import { getElement, renderCase, renderClasses, renderQueue, renderRelatedImages, showMessage } from "./view.js";

let queue; // from ReviewSession.build_queue_payload
let caseDetails; // from ReviewSession.build_case_payload
let caseIndex = 0;
let relatedIndex = 0;
let undoStack = []; // the decisions made in this tab, oldest first: { caseIndex, entry }

/** Send a GET request, or a POST request if there is a `body`. Return the parsed response. */
async function fetchJson(route, body) {
  const headers = { "Content-Type": "application/json" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  const response = await fetch(route, options).catch(() => {
    throw new Error("`datacourt review` does not respond. Restart it: every confirmed decision is in the ledger.");
  });
  const payload = await response.json();
  if (!response.ok) throw new Error(payload.error);
  return payload;
}

/** Run `action` unless another is running, so that no key press applies to a case that is not yet visible. */
async function runExclusive(action) {
  if (document.body.ariaBusy === "true") return;
  document.body.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    showMessage(error.message, { isError: true });
  } finally {
    document.body.ariaBusy = "false";
  }
}

async function openCase(index) {
  caseDetails = await fetchJson(`case/${index}`);
  caseIndex = index;
  getElement("note").value = "";
  renderQueue(queue, caseIndex, (selectedIndex) => runExclusive(() => openCase(selectedIndex)));
  renderCase(caseDetails, queue.isRedacted);
  selectRelatedImage(0);
  // Stay busy until the image is visible. Its error handler reports a failure.
  await getElement("case-image").querySelector("img")?.decode().catch(() => {});
}

function selectRelatedImage(index) {
  relatedIndex = index % Math.max(caseDetails.relatedImages.length, 1);
  renderRelatedImages(caseDetails, relatedIndex, queue.isRedacted, selectRelatedImage);
}

/** Return the first pending case from `startIndex`, wrapping around, or the current case if none is pending. */
function findPendingCase(startIndex) {
  const isAdjudicating = getElement("adjudicate").checked;
  const isPending = (item) => (isAdjudicating ? item.status !== "resolved" : !item.ownReview);
  const pendingIndices = [...queue.cases.keys()].filter((index) => isPending(queue.cases[index]));
  return pendingIndices.find((index) => index >= startIndex) ?? pendingIndices[0] ?? caseIndex;
}

async function submitDecision(choice, details = {}) {
  const request = { choice, note: getElement("note").value, adjudicate: getElement("adjudicate").checked, ...details };
  queue = await fetchJson(`case/${caseIndex}`, request);
  const { path, status, ownReview } = queue.cases[caseIndex];
  undoStack.push({ caseIndex, entry: ownReview.entry });
  const newLabel = details.label ? ` as ${details.label}` : "";
  showMessage(`Saved: ${choice} ${path}${newLabel}. It is ${status}.`);
  await openCase(findPendingCase(caseIndex + 1));
}

/** Undo the reviewer's decision on the current case or, if it has none, the last one made in this tab. */
async function undoDecision() {
  const { ownReview } = queue.cases[caseIndex];
  const target = ownReview ? { caseIndex, entry: ownReview.entry } : undoStack.at(-1);
  if (!target) {
    showMessage("Nothing to undo.");
    return;
  }
  queue = await fetchJson("undo", { entry: target.entry });
  undoStack = undoStack.filter(({ entry }) => entry !== target.entry);
  showMessage(`Undone: ${queue.cases[target.caseIndex].path}`);
  await openCase(target.caseIndex);
}

function updateLabelPicker() {
  renderClasses(queue.classes, caseDetails, (label) => {
    getElement("label-picker").close();
    runExclusive(() => submitDecision("relabel", { label }));
  });
}

function openLabelPicker() {
  getElement("class-filter").value = "";
  updateLabelPicker();
  getElement("label-picker").showModal();
}

function setAdjudicating(isAdjudicating) {
  getElement("adjudicate").checked = isAdjudicating;
  for (const button of document.querySelectorAll(".indecisive")) button.disabled = isAdjudicating;
}

const ACTION_BY_KEY = {
  k: () => submitDecision("keep"),
  r: openLabelPicker,
  x: () => submitDecision("remove"),
  d: () => submitDecision("remove", { allCopies: true }),
  u: () => submitDecision("unsure"),
  e: () => submitDecision("escalate"),
  z: undoDecision,
  n: () => getElement("note").focus(),
  c: () => selectRelatedImage(relatedIndex + 1),
  a: () => setAdjudicating(!getElement("adjudicate").checked),
  arrowleft: () => openCase(Math.max(caseIndex - 1, 0)),
  arrowright: () => openCase(Math.min(caseIndex + 1, queue.cases.length - 1)),
};
const actionButtons = [...document.querySelectorAll("[data-key]")];

function handlePickerKey(event) {
  const filter = getElement("class-filter");
  const buttons = [...getElement("classes").querySelectorAll("button")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    // While the filter has the focus, the first class is selected. Moving above it focuses the filter.
    const index = Math.max(buttons.indexOf(document.activeElement), 0) + step;
    (buttons[Math.min(index, buttons.length - 1)] ?? filter).focus();
  } else if (event.key === "Enter" && event.target === filter) {
    event.preventDefault();
    buttons[0]?.click();
  }
}

function handleShortcutKey(event) {
  const key = event.key.toLowerCase();
  if (!Object.hasOwn(ACTION_BY_KEY, key)) return;
  const button = actionButtons.find((candidate) => candidate.dataset.key === key);
  // Auto-repeat of a held key must not decide a series of cases.
  if (button && (event.repeat || button.disabled || button.hidden)) return;
  event.preventDefault();
  runExclusive(ACTION_BY_KEY[key]);
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (getElement("label-picker").open) {
    handlePickerKey(event);
  } else if (event.target !== getElement("note")) {
    handleShortcutKey(event);
  } else if (["Enter", "Escape"].includes(event.key)) {
    getElement("note").blur();
  }
});

for (const button of actionButtons) {
  button.onclick = () => runExclusive(ACTION_BY_KEY[button.dataset.key]);
}
getElement("class-filter").oninput = updateLabelPicker;
getElement("label-picker").onclick = (event) => {
  // A click on the backdrop targets the dialog itself.
  if (event.target === getElement("label-picker")) getElement("label-picker").close();
};
getElement("adjudicate").onchange = () => setAdjudicating(getElement("adjudicate").checked);

runExclusive(async () => {
  queue = await fetchJson("queue");
  setAdjudicating(queue.isAdjudicating);
  await openCase(findPendingCase(0));
});
