// Drives the dashboard as a user would. `cargo xtask dashboard` starts the cluster, and then this.
const assert = require("node:assert/strict");
const { execFileSync, spawn } = require("node:child_process");
const { once } = require("node:events");
const { createServer } = require("node:http");
const { dirname } = require("node:path");
const { after, before, test } = require("node:test");
const { chromium } = require("playwright-core");

/** @typedef {import("playwright-core").Page} Page */

const { binary, screenshots, markup, address, all, guarded, large, upgrading, pids } = JSON.parse(process.argv[2]);
const [DESKTOP, PHONE] = [{ width: 1360, height: 940 }, { width: 390, height: 844 }];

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
    const url = new URL(`${place.startsWith(large) ? "https" : "http"}://${place}`);
    const page = await browser.newPage({ viewport: DESKTOP, ignoreHTTPSErrors: true });
    /** @type {string[]} */
    const mishaps = [];
    page.setDefaultTimeout(60_000);
    page.on("pageerror", (error) => mishaps.push(error.message));
    page.on("dialog", (dialog) => mishaps.push(`a dialog: ${dialog.message()}`));
    page.on("request", (request) => new URL(request.url()).host === url.host || mishaps.push(request.url()));
    await page.goto(url.href);
    await check(page).catch(async (error) => assert.fail(`${error}\nThe page says: ${await page.innerText("body")}`));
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
 * Checks that nothing is wider than the window, on a phone and on a desktop, and takes a picture of each.
 * @param {Page} page
 * @param {string} name
 */
async function shoot(page, name) {
  for (const viewport of [PHONE, DESKTOP]) {
    await page.setViewportSize(viewport);
    const tooWide = "[...document.querySelectorAll('html, .scroll')].filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.id)";
    assert.deepEqual(await page.evaluate(tooWide), []);
    if (screenshots) await page.screenshot({ path: `${screenshots}/${name}-${viewport.width}.png` });
  }
}

/** @param {string} line A command that names its controller. */
function shell(line) {
  return execFileSync("sh", ["-c", line], { env: { PATH: `${dirname(binary)}:${process.env.PATH}` }, encoding: "utf8" });
}

/** @param {string} words */
function run(words) {
  return shell(`shardwright ${words} --endpoints ${address}`);
}

/**
 * @param {Page} page
 * @param {string} id
 */
function isInView(page, id) {
  const top = `document.getElementById("${id}").getBoundingClientRect().top`;
  return page.evaluate(`${top} >= 0 && ${top} < innerHeight`);
}

/**
 * Stops processes while `check` runs.
 * @param {number[]} stopped
 * @param {() => Promise<void>} check
 */
async function whileStopped(stopped, check) {
  stopped.forEach((pid) => process.kill(pid, "SIGSTOP"));
  await check().finally(() => stopped.forEach((pid) => process.kill(pid, "SIGCONT")));
}

onPage("the first screen has every map and every node", address, async (page) => {
  await shows(page, "cluster-verdict", "Healthy: 5 maps, 3 controller nodes, 6 store nodes.");
  await shows(page, "members", "leader");
  await page.locator("#archives tr", { hasText: /kv \/ east-2.* to .*current/ }).waitFor();
  await shoot(page, "healthy");
  await page.locator("#maps").getByRole("link", { name: "tenants" }).click();
  await shows(page, "facts", "2 shards");
});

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
  assert.match(shell(await page.innerText("#plan code")), /version 2 -> 3[^]*3 of 10 shards move/);
  await shows(page, "plan", "The preview has ended");
  await shows(page, "grid-title", "Holders now");
  await shows(page, "groups", "it's:80, $(false):80");
});

onPage("any shard of the largest map is two picks away", `${address}/#huge`, async (page) => {
  await shows(page, "facts", "1,048,576 shards");
  assert.equal(await page.locator("#grid .cell").count(), 1024);
  await shoot(page, "huge");
  await page.getByLabel("Shards 1047552 to 1048575").click();
  await page.getByLabel("Shard 1048575: c").click();
  await shows(page, "shard-history", "nobody → c");
  await page.fill("#find-shard", "99,999");
  await page.press("#find-shard", "Enter");
  await shows(page, "shard-title", "Shard 99999");
});

onPage("a named shard is found by its name", `${address}/#tenants`, async (page) => {
  await shows(page, "history", "add acme, globex");
  await page.fill("#find-shard", " globex ");
  await page.keyboard.press("Enter");
  await shows(page, "shard-title", "Shard globex");
  await shows(page, "shard-now", "Held by b. Ready standbys: a.");
});

onPage("hand-offs and sizes, in light and dark", `${address}/#kv`, async (page) => {
  await shows(page, "handoffs", "west-2 to prepare");
  await shows(page, "groups", "MiB");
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

onPage("it asks for a token, refuses one that cannot be sent, and signs out", guarded, async (page) => {
  for (const [token, reason] of [["wrong", "not known"], ["sesame€", "has “€”"]]) {
    await page.fill("#token", token);
    await page.keyboard.press("Enter");
    await shows(page, "sign-in-reason", reason);
  }
  await page.fill("#token", " sesame ");
  await page.keyboard.press("Enter");
  await shows(page, "maps", "Empty");
  await page.click("#sign-out");
  await page.locator("#sign-in").waitFor();
});

onPage("a node that hangs is noticed by a ping, without waiting for a refresh to fail", guarded, async (page) => {
  await page.fill("#token", "sesame");
  await page.keyboard.press("Enter");
  await shows(page, "cluster-verdict", "Healthy");
  await page.route("**/v1/**", () => {});
  await whileStopped([pids.guarded], () => shows(page, "trouble", "stale"));
  await page.unrouteAll();
  await page.locator("#trouble").waitFor({ state: "hidden" });
});

onPage("a version, a shard and a group are in the address, and colours stay", `${address}/#default`, async (page) => {
  const colours = () => page.evaluate("[...document.querySelectorAll('#groups .tag')].map((it) => it.style.cssText)");
  await page.locator("#history button", { hasText: "v1" }).click();
  await page.getByLabel("Shard 3: 100").click();
  await page.locator("#groups").getByRole("link", { name: "200" }).click();
  await shows(page, "group-shards", "5-9");
  const before = await colours();
  assert.equal(new URL(page.url()).hash, "#default?version=1&shard=3&group=200");
  await page.reload();
  await shows(page, "shard-now", "Targets at version 1: 100");
  await shows(page, "group-now", "It has 5 shards");
  assert.deepEqual(await colours(), before);
  for (const id of ["group-card", "shard-card", "live"]) {
    await page.goBack();
    await page.locator(`#${id}`).waitFor({ state: "hidden" });
  }
});

onPage("a link to what is gone says so", `${address}/#tenants?version=1&shard=initech`, async (page) => {
  await shows(page, "not-found", "no shard “initech”");
  run("compact --before 2 --map tenants");
  await page.reload();
  await shows(page, "not-found", "Version 1 has been compacted");
  await page.goto(`http://${address}/#tenants?version=99`);
  await shows(page, "not-found", "no version “99”");
  run("map delete tenants");
  await shows(page, "missing", "no map named “tenants”");
});

onPage("on a phone, what is picked comes into view", `${address}/#kv`, async (page) => {
  await page.setViewportSize(PHONE);
  await page.getByLabel("Shard 17:").click();
  await shows(page, "shard-history", "latency");
  assert.ok(await isInView(page, "shard-title"));
  await page.locator("#history button", { hasText: "launch" }).click();
  await shows(page, "grid-title", "version 1");
  assert.ok(await isInView(page, "grid-title"));
});

onPage("load, zones, and the loss of one", `${address}/#zoned`, async (page) => {
  const loads = Object.fromEntries(Array.from({ length: 96 }, (_, shard) => [shard, Math.floor(9000 / (1 + ((shard * 37) % 96)))]));
  assert.ok((await fetch(`http://${address}/v1/maps/zoned/loads`, { method: "POST", body: JSON.stringify({ loads }) })).ok);
  await page.click("#by-load");
  await page.getByLabel(/^Shard 0: .*load 9,000/).waitFor();
  await shows(page, "groups", "% of share");
  await shoot(page, "load");
  await page.selectOption("#change", "zone");
  await page.selectOption("#zone", "b");
  await page.click("#what-if .primary");
  await shows(page, "plan", "48 shards would need another holder. Each has a ready standby in another zone.");
  assert.equal(await page.locator("#grid .moving").count(), 48);
  await shows(page, "busiest", "9,000");
  run("map update zoned --standbys 0");
  await shows(page, "plan", "No ready copy would be left of");
  assert.equal(await page.locator("#grid .failing").count(), 48);
  await page.goBack();
  await shows(page, "grid-title", "Holders now");
});

onPage("a join in a zone and a leave do what their previews show, and groups keep their tags", `${address}/#zoned`, async (page) => {
  const tag = () => page.locator("#groups a", { hasText: "b2" }).innerText();
  const before = await tag();
  await page.fill("#join-zone", "a");
  for (const [change, moves] of [["join", 19], ["leave", 19]]) {
    await page.selectOption("#change", String(change));
    await page.fill("#group", "a0");
    await page.click("#what-if .primary");
    await shows(page, "plan", `${moves} of 96 shards would move`);
    assert.match(shell(await page.innerText("#plan code")), new RegExp(`${moves} of 96 shards move`));
    await shows(page, "plan", "The preview has ended");
    assert.equal(await tag(), before);
    assert.equal(run("query --map zoned --json").includes('"a0"'), change === "join");
  }
});

onPage("after a stall it refreshes at once, and until then says that it is stale", `${address}/#default`, async (page) => {
  await shows(page, "verdict", "Settled");
  await whileStopped([pids.controllers[0]], async () => {
    await shows(page, "trouble", "stale");
    await page.evaluate("location.hash = ''");
    await page.locator("#cluster-page").waitFor();
    await page.goBack();
  });
  run("join after-the-stall");
  await page.locator("#trouble").waitFor({ state: "hidden" });
  await page.locator("#groups", { hasText: "after-the-stall" }).waitFor({ timeout: 10_000 });
});

onPage("a right token is taken although the refusal of an earlier request comes after it", guarded, async (page) => {
  await page.locator("#sign-in").waitFor();
  /** @type {import("playwright-core").Route} */
  const late = await new Promise((resolve) => page.route("**/v1/overview", resolve, { times: 1 }));
  await page.fill("#token", "sesame");
  await page.keyboard.press("Enter");
  await late.continue();
  await shows(page, "cluster-verdict", "Healthy");
});

onPage("a standby's takeover is in its shard's history, through an election", `${address}/#warm?shard=0`, async (page) => {
  run("map create warm --shards 1 --mode leased --standbys 1 --lease 15s");
  const flags = ["--endpoints", all, "--map", "warm", "--follow", "true", "--", "sleep", "600"];
  const host = (/** @type {number} */ number) => `ip-10-200-30-${number}.eu-central-1.compute.internal`;
  const workers = [spawn(binary, ["worker", "--group", host(1), ...flags])];
  try {
    await shows(page, "shard-now", `Held by ${host(1)}`);
    workers.push(spawn(binary, ["worker", "--group", host(2), ...flags]));
    await shows(page, "shard-now", `Ready standbys: ${host(2)}`);
    const leader = JSON.parse(run("member list --json")).leader;
    await whileStopped([pids.controllers[leader - 1]], async () => {
      while ([null, leader].includes(JSON.parse(shell(`shardwright member list --json --endpoints ${all.split(",")[leader % 3]}`)).leader));
    });
    await shows(page, "verdict", "Settled");
    workers[0].kill("SIGKILL");
    await shows(page, "shard-holders", `took over from ${host(1)}`);
    await shoot(page, "takeover");
  } finally {
    run("map update warm --grace 0s");
    await Promise.all(workers.map((worker) => worker.kill("SIGKILL") && once(worker, "exit")));
  }
  await shows(page, "verdict", "Unserved");
  run("map delete warm");
});

onPage("a map's growth, rules and labels are shown, and an old version keeps its shards", `${address}/#ruled`, async (page) => {
  run("map create ruled --shards 2");
  run("join small --map ruled");
  run("join large --label size=big --map ruled");
  run("rule add big --shards 0 --require size=big --map ruled");
  run("map grow ruled --shards 8");
  await shows(page, "history", "grow from 2 to 8 shards");
  await shows(page, "facts", "grown from 2");
  await shows(page, "rules", "0-3");
  await shows(page, "groups", "size=big");
  await page.getByLabel("Shard 3: large").waitFor();
  await shoot(page, "rules");
  await page.locator("#history button", { hasText: "v3" }).click();
  await shows(page, "scale", "Shards 0 to 1.");
  run("map delete ruled");
});

onPage("a repair is shown beside its node, and a gap in an archive's window", address, async (page) => {
  await page.route("**/v1/overview", async (route) => {
    const json = await (await route.fetch()).json();
    json.controller.members[0].repaired_at_ms = Date.UTC(2031, 5);
    json.controller.archive = { window: [{ from_ms: 1, to_ms: 2 }, { from_ms: 4, to_ms: 5 }], problem: "" };
    await route.fulfill({ json });
  });
  await page.locator("#members tr", { hasText: /repaired .*2031/ }).waitFor();
  await shows(page, "archives", "1 gap");
  await page.unrouteAll({ behavior: "ignoreErrors" });
});

onPage("a proxy is shown with its upstream, and with why that is down", `${address}/#proxied`, async (page) => {
  run("map create proxied --shards 2 --mode leased");
  const server = createServer((_, response) => response.end()).listen(0, "127.0.0.1");
  await once(server, "listening");
  const upstream = `127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`;
  const worker = spawn(binary, `worker --endpoints ${address} --map proxied --group a --key host --proxy 127.0.0.1:0 --upstream ${upstream}`.split(" "));
  try {
    await shows(page, "groups", upstream);
    await shoot(page, "proxied");
    server.close().closeAllConnections();
    await shows(page, "groups", "is down");
  } finally {
    server.close();
    await (worker.kill("SIGKILL") && once(worker, "exit"));
  }
  await shows(page, "verdict", "Unserved");
  run("map delete proxied");
});

onPage("a name that gets an old number has none of its past", `${address}/#reused?shard=first`, async (page) => {
  for (const words of ["map create reused --named", "join a --map reused", "shard add first --map reused"]) run(words);
  await shows(page, "shard-history", "add first");
  for (const words of ["shard remove first", "shard add the-second"]) run(`${words} --map reused`);
  await shows(page, "history", "add the-second");
  await page.fill("#find-shard", "SECOND");
  await page.keyboard.press("Enter");
  await shows(page, "shard-history", "add the-second");
  assert.doesNotMatch(await page.innerText("#shard-card"), /first/);
  run("compact --before 4 --map reused");
  await page.locator("#history", { hasNotText: "add first" }).waitFor();
  run("map delete reused");
});

onPage("thousands of maps and hundreds of groups can be searched, over TLS", large, async (page) => {
  await shows(page, "cluster-verdict", "3,001 maps");
  assert.equal(await page.locator("#maps tbody tr").count(), 50);
  await shoot(page, "large");
  await page.fill("#find-map", " TEAM-2999");
  await page.locator("#maps").getByRole("link").click();
  await page.click("#more-groups");
  assert.equal(await page.locator("#groups tbody tr").count(), 250);
  await page.fill("#find-group", "host-249");
  assert.equal(await page.locator("#groups tbody tr").count(), 1);
  await page.fill("#group", "newcomer");
  await page.keyboard.press("Enter");
  await shows(page, "plan", "--tls-ca");
});

onPage("a stuck hand-off of a large map ages, and its command ends it", `${address}/#scripted`, async (page) => {
  run("map create scripted --shards 20000 --mode durable --release-timeout 1s --max-handoffs 1");
  run("join db --map scripted");
  await shows(page, "verdict", "Stuck: shard");
  await shows(page, "handoffs", "stuck for");
  const stuck = await page.locator("#handoffs .bad").first().innerText();
  await page.locator("#handoffs .bad", { hasNotText: stuck }).first().waitFor();
  const line = await page.innerText("#map-problems code");
  assert.match(line, /^shardwright ack \d+ prepare --epoch \d+ --group db --map scripted/);
  shell(line);
  await page.locator("#map-problems code", { hasNotText: line }).waitFor();
});

onPage("an upgrade in progress is shown, with the command that follows it", upgrading, async (page) => {
  await shows(page, "problems", "An upgrade is in progress: the controller is at feature level 2 of 3.");
  const line = await page.locator("#problems .notice code").first().innerText();
  assert.match(line, /^shardwright upgrade status/);
  assert.match(shell(line), /^controller +2 /m);
});

onPage("a parked shard has its error, and the command that retries it", `${address}/#poisoned`, async (page) => {
  run("map create poisoned --shards 4 --mode leased");
  const script = `[ "$SHARDWRIGHT_SHARD" != 1 ] && exec sleep 600; echo 'bad record' >&2; exit 1`;
  const flags = ["--endpoints", address, "--map", "poisoned", "--", "sh", "-c", script];
  const workers = ["p", "q"].map((group) => spawn(binary, ["worker", "--group", group, ...flags]));
  try {
    await shows(page, "failing", "parked for");
    await shows(page, "failing", "bad record");
    await shows(page, "map-problems", "shardwright retry 1 --map poisoned");
  } finally {
    await Promise.all(workers.map((worker) => worker.kill() && once(worker, "exit")));
  }
  run("map delete poisoned");
});

onPage("what is broken anywhere is on the first screen, worst first", address, async (page) => {
  run("map create jobs --shards 4 --mode leased");
  const script = `[ "$SHARDWRIGHT_SHARD" != 2 ] && exec sleep 600; echo '${markup}' >&2; exit 1`;
  const worker = spawn(binary, ["worker", "--endpoints", address, "--map", "jobs", "--group", "w", "--", "sh", "-c", script]);
  after(() => worker.kill());
  await whileStopped([pids.controllers[2], pids.store], async () => {
    const problems = ["Failing", "Stuck", "Node 3 of the controller.*is down", "of store group east-1.*is down"];
    await page.locator("#problems", { hasText: new RegExp(problems.map((it) => `since.*${it}`).join(".*")) }).waitFor();
    await shows(page, "cluster-verdict", "Not healthy: 4 problems");
    await shoot(page, "broken");
    await page.locator("#problems").getByRole("link", { name: "jobs" }).click();
    await shows(page, "failing", markup);
    await shows(page, "elsewhere", "3 problems elsewhere");
    await shoot(page, "failing");
  });
});
