// Drives the dashboard as a user would. `cargo xtask dashboard` starts the cluster, and then this.
const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { dirname } = require("node:path");
const { after, before, test } = require("node:test");
const { chromium } = require("playwright-core");

/** @typedef {import("playwright-core").Page} Page */

const [binary, address, guarded, markup, screenshots] = process.argv.slice(2);

/** @type {import("playwright-core").Browser} */
let browser;

before(async () => {
  const executablePath = execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  const args = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"];
  browser = await chromium.launch({ executablePath, args });
});
after(() => browser.close());

/**
 * A check on a new page. It also fails on a script error, a dialog, or a request to anywhere else.
 * @param {string} title
 * @param {string} place
 * @param {(page: Page) => Promise<void>} check
 */
function onPage(title, place, check) {
  test(title, async () => {
    const [page, url] = [await browser.newPage({ viewport: { width: 1360, height: 940 } }), new URL(`http://${place}`)];
    /** @type {string[]} */
    const mishaps = [];
    page.setDefaultTimeout(120_000);
    page.on("pageerror", (error) => mishaps.push(error.message));
    page.on("dialog", (dialog) => mishaps.push(`a dialog: ${dialog.message()}`));
    page.on("request", (request) => new URL(request.url()).host === url.host || mishaps.push(request.url()));
    await page.goto(url.href);
    await check(page);
    await page.close();
    assert.deepEqual(mishaps, []);
  });
}

/**
 * @param {Page} page
 * @param {string} id
 * @param {string} text
 */
function shows(page, id, text) {
  return page.locator(`#${id}`, { hasText: text }).waitFor();
}

/**
 * @param {Page} page
 * @param {string} name
 */
async function shoot(page, name) {
  if (screenshots) await page.screenshot({ path: `${screenshots}/${name}.png` });
}

onPage("users' text stays text", `${address}/#default`, async (page) => {
  await shows(page, "groups", markup);
  await shows(page, "history", markup);
  assert.equal(await page.locator("#injected, main img").count(), 0);
});

onPage("a shard's past and a version's diff, by keyboard", `${address}/#default`, async (page) => {
  await shows(page, "verdict", "Settled");
  await page.locator("#find button").focus();
  for (const key of ["Tab", "ArrowRight", "ArrowRight", "ArrowRight", "Enter"]) await page.keyboard.press(key);
  await shows(page, "shard-history", "shard 3: 100 → 200");
  assert.equal(await page.locator("#grid :focus").getAttribute("aria-label"), "Shard 3: 200, pinned");
  await shoot(page, "shard");
  await page.locator("#history button", { hasText: "v1" }).press("Enter");
  await shows(page, "grid-title", "version 1");
  assert.equal(await page.locator("#grid .moving").count(), 10);
});

onPage("a what-if changes nothing, and its command does what it showed", `${address}/#default`, async (page) => {
  await shows(page, "facts", "version 2");
  await page.fill("#group", "300");
  await page.fill("#servers", "it's:80, $(false):80,");
  await page.press("#servers", "Enter");
  await shows(page, "plan", "3 of 10 shards would move");
  assert.equal(await page.locator("#grid .moving").count(), 3);
  await shoot(page, "plan");
  const env = { PATH: `${dirname(binary)}:${process.env.PATH}` };
  const output = execFileSync("sh", ["-c", await page.innerText("#plan code")], { env, encoding: "utf8" });
  assert.match(output, /version 2 -> 3[^]*3 of 10 shards move/);
  await page.click("#live");
  await shows(page, "groups", "it's:80, $(false):80");
});

onPage("any shard of the largest map is two picks away", `${address}/#huge`, async (page) => {
  await shows(page, "facts", "1,048,576 shards");
  assert.equal(await page.locator("#grid .cell").count(), 1024);
  await shoot(page, "huge");
  await page.getByLabel("Shards 1047552 to 1048575").click();
  await page.getByLabel("Shard 1048575: c").click();
  await shows(page, "shard-history", "nobody → c");
});

onPage("a named shard is found by its name", `${address}/#tenants`, async (page) => {
  await shows(page, "history", "add acme, globex");
  await page.fill("#find-shard", " globex ");
  await page.keyboard.press("Enter");
  await shows(page, "shard-title", "Shard globex");
  await shows(page, "shard-now", "Held by b. Ready standbys: a.");
});

onPage("hand-offs, sizes and members, in light and dark", `${address}/#kv`, async (page) => {
  await shows(page, "handoffs", "west-2 to prepare");
  await shows(page, "groups", "MiB");
  await shows(page, "members", "leader");
  await page.locator("#groups tr", { hasText: /west-2.*[1-9] keys|west-2.*\d\d keys/ }).waitFor();
  const backgrounds = new Set();
  for (const colorScheme of /** @type {const} */ (["light", "dark"])) {
    await page.emulateMedia({ colorScheme });
    backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"));
    await shoot(page, colorScheme);
  }
  assert.equal(backgrounds.size, 2);
});

onPage("it says when it loses the controller, and recovers", `${address}/#default`, async (page) => {
  await shows(page, "verdict", "Settled");
  await page.context().setOffline(true);
  await shows(page, "trouble", "Lost the controller");
  await page.context().setOffline(false);
  await page.locator("#trouble").waitFor({ state: "hidden" });
});

onPage("it asks for a token", guarded, async (page) => {
  await page.fill("#token", "wrong");
  await page.keyboard.press("Enter");
  await shows(page, "sign-in-reason", "not known");
  await page.fill("#token", " sesame ");
  await page.keyboard.press("Enter");
  await shows(page, "verdict", "Empty");
});
