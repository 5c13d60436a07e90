// Which samples a page shows. The choices live in its address, so a link, a reload and Back all keep them.

const QUERY = ["search", "where", "sort", "order", "prompt"];
const CHOICES = ["step", ...QUERY];

export function withChoices(fragment) {
  const address = new URL(fragment, location);
  for (const [name, value] of new URLSearchParams(location.search)) {
    if (CHOICES.includes(name)) address.searchParams.set(name, value);
  }
  return address.href;
}

function changedAddress(changes) {
  const address = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    value === "" ? address.searchParams.delete(name) : address.searchParams.set(name, value);
  }
  return address;
}

/** The server shows the nearest step that has samples, and the address follows it. */
export function noteShownStep(box) {
  const step = box.querySelector("input[name=step]")?.defaultValue;
  if (step != null && new URLSearchParams(location.search).has("step")) {
    history.replaceState(null, "", changedAddress({ step }));
  }
}

export function keepChoices(root, refresh) {
  const fields = [...root.querySelectorAll("form [name]")];

  function adopt() {
    const chosen = new URLSearchParams(location.search);
    for (const field of fields) field.value = chosen.get(field.name) ?? "";
    refresh();
  }

  function choose(changes) {
    const address = changedAddress(changes);
    if (address.href !== location.href) history.pushState(null, "", address);
    adopt();
  }

  const typed = () => Object.fromEntries(fields.map((field) => [field.name, field.value.trim()]));
  root.addEventListener("submit", (event) => event.preventDefault());
  root.addEventListener("change", ({ target }) =>
    choose(target.name === "step" ? { step: target.value } : { ...typed(), step: "" }),
  );
  root.addEventListener("click", ({ target: { dataset } }) => {
    const nothing = Object.fromEntries(QUERY.map((name) => [name, ""]));
    if ("prompt" in dataset) choose({ ...nothing, prompt: dataset.prompt, step: dataset.step ?? "" });
    else if ("step" in dataset) choose({ step: dataset.step });
  });
  addEventListener("popstate", adopt);
  adopt();
}
