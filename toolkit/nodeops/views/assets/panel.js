
// Sends a panel's forms and clicks to the kernel as messages. It never writes to a widget's state, so
// nothing typed here can be saved with the notebook.
const PART_BYTES = 2 ** 21;
const MOST_BYTES = 256e6;
const SEEN_MS = 20000;

const all = (root, selector) => [...root.querySelectorAll(selector)];
const selecting = (row) => row.matches("tr") && !getSelection().isCollapsed; // to copy a name
const fieldsOf = (form) =>
  Object.fromEntries([...new FormData(form)].filter(([name]) => name !== "pasted" && name !== "upload"));

// A live view is drawn again under the reader's hands. Their search, order and place go with it.
function carryOver(old, now, focused) {
  const { narrow, sort } = window.nodeopsViews;
  const opened = all(old, "details[open] > summary").map((summary) => summary.textContent);
  for (const summary of all(now, "summary")) summary.parentElement.open ||= opened.includes(summary.textContent);
  if (old.contains(focused)) all(now, "[name]").find((one) => one.name === focused.name)?.focus({ preventScroll: true });
  const [was, finder] = [old, now].map((view) => view.querySelector(".finder"));
  if (!was || !finder || old.querySelector("h2")?.textContent !== now.querySelector("h2")?.textContent) return;
  const states = all(was, ".chip :checked").map((box) => box.value);
  for (const box of all(finder, ".chip input")) box.checked = states.includes(box.value);
  const [typed, search] = [was, finder].map((view) => view.querySelector("[type=search]"));
  if (typed && search) {
    search.replaceWith(typed);
    if (typed === focused) typed.focus({ preventScroll: true });
  }
  if (was.dataset.everything) finder.dataset.everything = "yes";
  const sorted = was.querySelector("th[aria-sort]");
  const header = all(finder, "th").find((th) => th.textContent === sorted?.textContent);
  if (header) sort(header, sorted.ariaSort);
  else narrow(finder);
  const top = was.querySelector(".scroll")?.lastTop;
  if (top) finder.querySelector(".scroll")?.scrollTo({ top });
}

function followRedraws(panel) {
  let focused = null;
  panel.addEventListener("focusin", ({ target }) => (focused = target));
  panel.addEventListener("focusout", ({ target }) => setTimeout(() => focused === target && (focused = null)));
  panel.addEventListener("scroll", ({ target }) => (target.lastTop = target.scrollTop), true);
  const mark = () => {
    const picked = new Set(JSON.parse(panel.querySelector("[data-picked]")?.dataset.picked ?? "[]"));
    for (const item of all(panel, "[data-pick]")) item.classList.toggle("picked", picked.has(item.dataset.pick));
    window.nodeopsViews.showAges();
  };
  const view = (nodes) => [...nodes].find((node) => node.matches?.(".nodeops"));
  const observer = new MutationObserver((changes) => {
    const redraws = changes.filter((change) => change.target.matches(".nodeops-panel, .widget-html-content"));
    for (const { removedNodes, addedNodes } of redraws) {
      const [old, now] = [view(removedNodes), view(addedNodes)];
      if (old && now) carryOver(old, now, focused);
      now?.querySelector(".close-up header")?.scrollIntoView({ block: "center" });
    }
    if (redraws.length) mark();
  });
  observer.observe(panel, { childList: true, subtree: true });
  mark();
  return observer;
}

async function upload(form, model) {
  const data = new FormData(form);
  const files = data.getAll("upload").filter((file) => file.name);
  if (data.get("pasted")?.trim()) files.push(new File([data.get("pasted")], "pasted"));
  if (files.reduce((bytes, file) => bytes + file.size, 0) > MOST_BYTES) {
    throw new Error(`Uploads are limited to ${MOST_BYTES / 1e6} MB. Compress the files, or give their paths.`);
  }
  const names = [];
  let first = true;
  for (const file of files) {
    const name = names.includes(file.name) ? `${names.length}-${file.name}` : file.name;
    names.push(name);
    for (let at = 0; at < file.size; at += PART_BYTES, first = false) {
      model.send({ file: name, first }, undefined, [await file.slice(at, at + PART_BYTES).arrayBuffer()]);
    }
  }
  return names;
}

async function render({ model, el }) {
  while (!el.closest(".nodeops-panel")) await new Promise((wake) => setTimeout(wake, 50));
  const panel = el.closest(".nodeops-panel");
  const send = (action, fields = {}, files = []) => model.send({ action, fields, files });

  let sending = false;
  panel.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (sending) return;
    sending = true;
    const [form, fields] = [event.target, fieldsOf(event.target)];
    if (form.elements.confirm) form.elements.confirm.value = "";
    await upload(form, model).then(
      (files) => send(form.dataset.action, fields, files),
      (error) => send("problem", { value: error.message }),
    );
    sending = false;
  });
  panel.addEventListener("input", ({ target: { form } }) => form?.dataset.edit && send(form.dataset.edit, fieldsOf(form)));
  panel.addEventListener("click", (event) => {
    const [button, node] = [event.target.closest("button"), event.target.closest("[data-pick]")];
    // The second click of a double click may land on whatever the first one brought up, such as Cancel.
    if (event.detail > 1 && (button || node)) event.preventDefault();
    else if (button?.dataset.action) send(button.dataset.action, { value: button.value });
    else if (node && !selecting(node)) send("pick", { value: node.dataset.pick });
  });
  panel.addEventListener("keydown", (event) => {
    const row = event.key === "Enter" && event.target.matches("[type=search]") && panel.querySelector("tr[data-pick]:not([hidden])");
    if (row) send("pick", { value: row.dataset.pick });
  });

  const observer = followRedraws(panel);
  const heartbeat = setInterval(() => send("seen"), SEEN_MS);
  send("seen");
  panel.dataset.ready = "";
  return () => (observer.disconnect(), clearInterval(heartbeat));
}

export default { render };
