// Renders the review page. Paths, labels and notes are user input, so they are inserted only as text nodes.

const MAX_LISTED_CLASSES = 12;
const MIN_SMOOTHED_WIDTH = 96; // in pixels; a narrower image is enlarged without interpolation

export function getElement(id) {
  return document.getElementById(id);
}

/** Empty `children`, such as null and "", are skipped. */
function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

function createButton(onclick, ...children) {
  return Object.assign(createElement("button", "", ...children), { onclick });
}

function createFrame(image, isRedacted) {
  if (isRedacted) return createElement("div", "frame muted", "Hidden by redact");
  const element = Object.assign(new Image(), { src: `image/${image.row}`, alt: image.path });
  element.onload = () => element.classList.toggle("pixelated", element.naturalWidth < MIN_SMOOTHED_WIDTH);
  element.onerror = () => element.replaceWith("Unreadable, or outside the directories of show_pictures_from");
  return createElement("div", "frame muted", element);
}

/** The label of `image`, highlighted if it differs from that of `caseImage`. */
function createLabel(image, caseImage) {
  return createElement("strong", image.label === caseImage.label ? "" : "negative", image.label);
}

function renderFigure(id, image, caseImage, isRedacted) {
  const details = [image.path, image.line ? `line ${image.line}` : "", image.size].filter(Boolean);
  const caption = createElement(
    "figcaption",
    "",
    createLabel(image, caseImage),
    image.split ? createElement("span", "tag", image.split) : null,
    createElement("span", "relation", image.relation ?? "this case"),
    createElement("div", "muted", details.join(" · ")),
  );
  getElement(id).replaceChildren(createFrame(image, isRedacted), caption);
}

function renderList(id, items, placeholder) {
  getElement(id).replaceChildren(...(items.length ? items : [createElement("li", "muted", placeholder)]));
}

function renderReviews({ status, reviews }) {
  Object.assign(getElement("status"), { textContent: status, className: `tag ${status}` });
  const items = reviews.map(({ reviewer, decision, note, isAdjudication }) =>
    createElement(
      "li",
      "",
      createElement("strong", "", reviewer),
      isAdjudication ? " adjudicated: " : ": ",
      decision,
      note ? createElement("q", "", note) : null,
    ),
  );
  renderList("reviews", items, status === "open" ? "None yet" : "Hidden until you have decided");
}

export function renderQueue(queue, caseIndex, onSelect) {
  const caseCount = queue.cases.length;
  const reviewedCount = queue.cases.filter((item) => item.ownReview).length;
  getElement("manifest").textContent = queue.manifest;
  getElement("headline").textContent = queue.headline;
  getElement("reviewer").textContent = `as ${queue.reviewer}`;
  getElement("position").textContent = `Case ${caseIndex + 1} of ${caseCount}`;
  getElement("progress-text").textContent = `${reviewedCount} of ${caseCount} reviewed`;
  Object.assign(getElement("progress"), { max: caseCount, value: reviewedCount });
  getElement("finished").hidden = reviewedCount < caseCount;

  const items = queue.cases.map((item, index) => {
    const outcome = item.status === "disputed" ? "disputed" : item.ownReview?.choice;
    const button = createButton(
      () => onSelect(index),
      createElement("span", "file-name", item.path.split(/[\\/]/).pop()),
      createElement("span", `muted ${outcome ?? ""}`, outcome ?? item.verdict),
    );
    button.ariaCurrent = String(index === caseIndex);
    return createElement("li", "", button);
  });
  getElement("queue").replaceChildren(...items);
  items[caseIndex].scrollIntoView({ block: "nearest" });
  renderReviews(queue.cases[caseIndex]);
}

export function renderCase(caseDetails, isRedacted) {
  const hasIdenticalFiles = caseDetails.identicalFileCount > 1;
  getElement("advice").textContent = caseDetails.advice;
  getElement("verdict").textContent = caseDetails.verdict;
  getElement("uncertainty").textContent = `${caseDetails.uncertainty} uncertainty`;
  renderFigure("case-image", caseDetails.image, caseDetails.image, isRedacted);

  const notices = [...caseDetails.matches];
  if (caseDetails.isLeak) notices.push("Keeping it does not clear the leak.");
  if (hasIdenticalFiles) notices.push("Identical files share one decision: Remove keeps one of them.");
  getElement("notices").replaceChildren(...(notices.length ? [createElement("p", "banner", notices.join(" "))] : []));

  // Each polarity is the id of its list.
  for (const [polarity, reasons] of Object.entries(caseDetails.reasons)) {
    const items = reasons.map(({ text, evidence }) =>
      createElement("li", "reason", createElement("span", "", text), createElement("span", "muted", evidence)),
    );
    renderList(polarity, items, "Nothing");
  }
  getElement("relabel").disabled = !caseDetails.canRelabel;
  getElement("remove-all").hidden = !hasIdenticalFiles;
}

export function renderRelatedImages(caseDetails, selectedIndex, isRedacted, onSelect) {
  const { relatedImages, image: caseImage } = caseDetails;
  const isEmpty = relatedImages.length === 0;
  getElement("compared-image").hidden = isEmpty;
  getElement("related-images").hidden = isEmpty;
  if (isEmpty) return;
  renderFigure("compared-image", relatedImages[selectedIndex], caseImage, isRedacted);
  const thumbnails = relatedImages.map((image, index) => {
    const thumbnail = createButton(
      () => onSelect(index),
      createFrame(image, isRedacted),
      createLabel(image, caseImage),
      createElement("span", "muted", image.relation),
    );
    return Object.assign(thumbnail, { title: image.path, ariaPressed: String(index === selectedIndex) });
  });
  getElement("related-images").replaceChildren(...thumbnails);
}

/** List the classes that contain the filter text: an exact match first, then the suggested label. */
export function renderClasses(classes, caseDetails, onSelect) {
  const { suggestedLabel, currentLabels } = caseDetails;
  const query = getElement("class-filter").value.trim().toLowerCase();
  const getRank = (name) => {
    if (name.toLowerCase() === query) return 0;
    return name === suggestedLabel ? 1 : 2;
  };
  const matches = classes
    .filter((name) => name.toLowerCase().includes(query) && currentLabels.some((label) => label !== name))
    .sort((first, second) => getRank(first) - getRank(second));
  const buttons = matches
    .slice(0, MAX_LISTED_CLASSES)
    .map((name) =>
      createButton(() => onSelect(name), name, name === suggestedLabel ? createElement("span", "tag", "suggested") : null),
    );
  let footer = "";
  if (matches.length === 0) footer = "No such class";
  else if (matches.length > buttons.length) footer = `${matches.length - buttons.length} more: type to filter them`;
  getElement("classes").replaceChildren(...buttons, createElement("div", "muted", footer));
}

export function showMessage(text, { isError = false } = {}) {
  Object.assign(getElement("message"), { textContent: text, className: isError ? "negative" : "" });
}
