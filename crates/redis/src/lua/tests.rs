//! The sandbox and the budget. What the libraries give is compared with Valkey by `xtask differential`.

use super::*;
use crate::resp::Reply;

fn run_in(interpreters: &Interpreters, source: &str) -> Result<Reply, Stop> {
    let limits = Limits { steps: 300_000, deadline: None, killed: None };
    let invocation = Invocation {
        digest: source,
        source: source.as_bytes(),
        function: None,
        keys: &[],
        args: &[],
        seed: 1,
        limits,
    };
    interpreters.run(invocation, &mut |args| Some(args.len().into()))
}

fn run(source: &str) -> Result<Reply, Stop> {
    run_in(&Interpreters::default(), source)
}

#[test]
fn a_function_that_is_cut_off_leaves_no_half_made_variable_behind() {
    let source = b"#!lua name=l
        local cache
        redis.register_function('f', function()
            if not cache then cache = {} for i = 1, 3 do cache[i] = redis.call('get', i) end end
            return #cache
        end)";
    let interpreters = Interpreters::default();
    let call = |mut answers: u32| {
        let limits = Limits { steps: 300_000, deadline: None, killed: None };
        let invocation =
            Invocation { digest: "l", source, function: Some("f"), keys: &[], args: &[], seed: 1, limits };
        let mut answer = |_| answers.checked_sub(1).map(|left| answers = left).map(|()| Reply::OK);
        interpreters.run(invocation, &mut answer).ok()
    };
    // The last call needs no command, because a whole run's variables are kept.
    assert_eq!([1, 3, 0].map(call), [None, Some(Reply::Integer(3)), Some(Reply::Integer(3))]);
}

#[test]
fn no_script_outlasts_its_budget() {
    for source in [
        "while true do end",
        "while true do pcall(function() while true do end end) end",
        "while true do xpcall(function() while true do end end, function() while true do end end) end",
        "while true do xpcall(error, function() while true do end end) end",
        "while true do coroutine.resume(coroutine.create(function() while true do end end)) end",
        "coroutine.wrap(function() while true do end end)()",
        "pcall(string.find, string.rep('a', 100), string.rep('a*', 20) .. 'b') return 1",
        "return (string.rep('a', 100)):match(string.rep('.-', 20) .. 'b')",
        "return string.gsub(string.rep('(', 5000), '%b()', '')",
        "for _ in string.gmatch(string.rep('a', 100), string.rep('a*', 20) .. 'b') do end",
        "local t = {} for i = 1, 2e4 do t[i] = -i end table.sort(t)",
        "while true do redis.pcall('ping') end",
        "local t = {} for i = 1, 40 do t = {t, t} end return t",
        "local t = {} for i = 1, 40 do t = {t, t} end return cjson.encode(t)",
        "load(function() return ' ' end)",
    ] {
        assert_eq!(run(source), Err(Stop::Time), "{source}");
    }
}

#[test]
fn no_script_catches_running_out_of_memory() {
    for source in [
        "return string.rep('x', 2^30)",
        "pcall(string.rep, 'x', 2^30) return 1",
        "pcall(function() local s = 'x' while true do s = s .. s end end) return 1",
        "xpcall(function() local s = 'x' while true do s = s .. s end end, type) return 1",
        "local s = string.rep('x', 2^24) return {s, s, s, s, s, s, s, s, s, s}",
        "local s = string.rep('x', 2^24) return #cmsgpack.pack(s, s, s, s, s, s, s, s, s, s)",
    ] {
        assert_eq!(run(source), Err(Stop::Memory), "{source}");
    }
}

#[test]
fn only_memory_that_is_in_use_counts() {
    let litter = "local s, n = string.rep('x', 2^24), 0 for i = 1, 40 do n = n + #(s .. i) end return n";
    assert_eq!(run(litter), Ok(Reply::Integer((40 << 24) + 71)));
    let hoard =
        "local s, t = string.rep('x', 2^24), {} for i = 1, 9 do t[i] = s .. i end for i = 1, 300 do end";
    assert_eq!(run(hoard), Err(Stop::Memory));
}

#[test]
fn cjson_decodes_what_redis_does_beyond_json() {
    for (json, check) in [
        ("[NaN, nan]", "t[1] ~= t[1] and t[2] ~= t[2]"),
        ("[Infinity, -Infinity, 1e999]", "t[1] == 1/0 and t[2] == -1/0 and t[3] == 1/0"),
        ("[0x10, +1, 01]", "t[1] == 16 and t[2] == 1 and t[3] == 1"),
        (r#"{"a\tb": "\255\\ud83d\\ude00\\n"}"#, r"t['a\tb'] == '\255\240\159\152\128\n'"),
    ] {
        assert_eq!(
            run(&format!("local t = cjson.decode('{json}') return {check}")),
            Ok(Reply::Integer(1)),
            "{json}"
        );
    }
    let nested = "return type(cjson.decode(string.rep('[', 200) .. string.rep(']', 200)))";
    assert_eq!(run(nested), Ok("table".into()));
}

#[test]
fn no_script_reaches_outside_or_changes_what_the_next_one_sees() {
    let interpreters = Interpreters::default();
    let missing = [
        "io",
        "os.exit()",
        "dofile",
        "loadfile",
        "require",
        "package",
        "debug",
        "print",
        "newproxy",
        "getfenv",
        "setfenv",
    ];
    let changes = [
        "x = 1",
        "_G.x = 1",
        "rawset(_G, 'x', 1)",
        "table.insert(_G, 1)",
        "setmetatable(_G, nil)",
        "getmetatable(_G).__index.x = 1",
        "string.len = nil",
        "getmetatable('').__index.len = nil",
        "getmetatable('').__index = nil",
        "redis.call = nil",
        "loadstring('x = 1')()",
        "coroutine.wrap(function() x = 1 end)()",
        "assert(loadstring('\\27LuaQ'))",
        "table.insert({}, -2^31, 1)",
    ];
    for source in missing.map(|name| format!("return {name}")).iter().map(String::as_str).chain(changes) {
        assert!(matches!(run_in(&interpreters, source), Ok(Reply::Error(_))), "{source}");
    }
    run_in(&interpreters, "redis.setresp(3) cjson.encode_max_depth(1)").unwrap();
    let seen = run_in(
        &interpreters,
        "return {('ab'):len(), redis.call('a'), true, cjson.encode({{1}}), (pcall(function() return x end))}",
    );
    assert_eq!(
        seen,
        Ok(Reply::Array(vec![2u64.into(), 1u64.into(), 1u64.into(), "[[1]]".into(), Reply::Null]))
    );
}

#[test]
fn a_command_takes_as_many_arguments_as_libraries_give_it() {
    let source = "local t = {} for i = 1, 7500 do t[i] = 'a' .. i end return {redis.call(unpack(t)), select(2, pcall(redis.call, unpack(t)))}";
    assert_eq!(run(source), Ok(Reply::array([7500u64, 7500])));
}

#[test]
fn a_protected_call_passes_on_any_number_of_results() {
    for count in [0u64, 19, 20, 21, 5000] {
        let source = format!(
            "local function many() return unpack({{}}, 1, {count}) end
            local resumed = select('#', coroutine.resume(coroutine.create(many)))
            return {{select('#', pcall(many)), select('#', xpcall(many, type)), resumed}}"
        );
        assert_eq!(run(&source), Ok(Reply::array([count + 1; 3])));
    }
}
