//! Lua's patterns. Lua's own matcher can backtrack for hours with no way to stop it, and this one counts its steps.

use std::ops::Range;

use mlua::{Lua, Result};

use super::{budget, errors::failure};

const MAX_CAPTURES: usize = 32;
const MAX_DEPTH: usize = 200;
const STEPS_PER_CHARGE: u64 = 1000;

#[derive(Clone)]
pub(super) enum Capture {
    /// Its closing parenthesis has not been reached.
    Open(usize),
    Text(Range<usize>),
    /// `()`, which captures a position.
    Position(usize),
}

pub(super) struct Matcher<'a> {
    lua: &'a Lua,
    text: &'a [u8],
    pub captures: Vec<Capture>,
    uncharged_steps: u64,
}

/// Whether `byte` is in the class that `%` and `name` stand for.
fn is_in_class(byte: u8, name: u8) -> bool {
    let is_member = match name.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => byte.is_ascii_whitespace() || byte == 0x0b,
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return byte == name,
    };
    is_member != name.is_ascii_uppercase()
}

/// `set` is what stands between the brackets.
fn is_in_set(byte: u8, mut set: &[u8]) -> bool {
    loop {
        let (is_member, rest) = match set {
            [] => return false,
            [b'%', name, rest @ ..] => (is_in_class(byte, *name), rest),
            [low, b'-', high, rest @ ..] => ((*low..=*high).contains(&byte), rest),
            [literal, rest @ ..] => (*literal == byte, rest),
        };
        if is_member {
            return true;
        }
        set = rest;
    }
}

/// `item` is a part of a pattern that matches one byte.
fn accepts(item: &[u8], byte: u8) -> bool {
    match item {
        [b'.'] => true,
        [b'%', name] => is_in_class(byte, *name),
        [b'[', b'^', set @ .., b']'] => !is_in_set(byte, set),
        [b'[', set @ .., b']'] => is_in_set(byte, set),
        _ => item == [byte],
    }
}

impl<'a> Matcher<'a> {
    pub fn new(lua: &'a Lua, text: &'a [u8]) -> Self {
        Self { lua, text, captures: Vec::new(), uncharged_steps: 0 }
    }

    /// Where a match that starts exactly at `start` ends.
    pub fn match_at(&mut self, start: usize, pattern: &[u8]) -> Result<Option<usize>> {
        self.captures.clear();
        self.rest(start, pattern, 0)
    }

    /// The first match that starts at `from` or later.
    pub fn search(&mut self, from: usize, pattern: &[u8], is_anchored: bool) -> Result<Option<Range<usize>>> {
        for start in (from..=self.text.len()).take(if is_anchored { 1 } else { usize::MAX }) {
            if let Some(end) = self.match_at(start, pattern)? {
                return Ok(Some(start..end));
            }
        }
        Ok(None)
    }

    pub fn step(&mut self, steps: usize) -> Result<()> {
        self.uncharged_steps += steps as u64;
        if self.uncharged_steps < STEPS_PER_CHARGE {
            Ok(())
        } else {
            budget::charge(self.lua, std::mem::take(&mut self.uncharged_steps))
        }
    }

    /// Splits off the item that a pattern starts with.
    fn item<'p>(&mut self, pattern: &'p [u8]) -> Result<(&'p [u8], &'p [u8])> {
        let len = match pattern {
            [b'%'] => return Err(failure(self.lua, "malformed pattern (ends with '%')")),
            [b'%', ..] => 2,
            [b'[', after @ ..] => {
                // A bracket that comes first in the set is one of its members.
                let mut end = 1 + usize::from(after.first() == Some(&b'^'));
                loop {
                    let byte = pattern
                        .get(end)
                        .ok_or_else(|| failure(self.lua, "malformed pattern (missing ']')"))?;
                    end += 1 + usize::from(*byte == b'%');
                    if pattern.get(end) == Some(&b']') {
                        break end + 1;
                    }
                }
            }
            _ => 1,
        };
        self.step(len)?;
        Ok(pattern.split_at(len))
    }

    fn accepts_at(&mut self, item: &[u8], at: usize) -> Result<bool> {
        self.step(item.len())?;
        Ok(self.text.get(at).is_some_and(|&byte| accepts(item, byte)))
    }

    /// Matches what is left of the pattern, from `at` on.
    fn rest(&mut self, mut at: usize, mut pattern: &[u8], depth: usize) -> Result<Option<usize>> {
        if depth > MAX_DEPTH {
            return Err(failure(self.lua, "pattern too complex"));
        }
        loop {
            self.step(1)?;
            let (next, rest) = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] => return Ok((at == self.text.len()).then_some(at)),
                [b'(', b')', rest @ ..] => return self.open(Capture::Position(at), at, rest, depth),
                [b'(', rest @ ..] => return self.open(Capture::Open(at), at, rest, depth),
                [b')', rest @ ..] => return self.close(at, rest, depth),
                [b'%', b'b', open, close, rest @ ..] => (self.balanced(at, *open, *close)?, rest),
                [b'%', b'b', ..] => return Err(failure(self.lua, "unbalanced pattern")),
                [b'%', b'f', b'[', ..] => {
                    let (set, rest) = self.item(&pattern[2..])?;
                    let [before, after] = [at.wrapping_sub(1), at]
                        .map(|at| accepts(set, self.text.get(at).copied().unwrap_or(0)));
                    ((!before && after).then_some(at), rest)
                }
                [b'%', b'f', ..] => return Err(failure(self.lua, "missing '[' after '%f' in pattern")),
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.repeated(at, *digit)?, rest),
                _ => match self.item(pattern)? {
                    (item, [count @ (b'?' | b'*' | b'+' | b'-'), rest @ ..]) => {
                        return self.several(at, item, *count, rest, depth);
                    }
                    (item, rest) => (self.accepts_at(item, at)?.then_some(at + 1), rest),
                },
            };
            let Some(next) = next else { return Ok(None) };
            (at, pattern) = (next, rest);
        }
    }

    /// An item that is followed by `?`, `*`, `+` or `-`.
    fn several(
        &mut self,
        at: usize,
        item: &[u8],
        count: u8,
        rest: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        let mut end = at;
        while (count != b'?' || end == at) && count != b'-' && self.accepts_at(item, end)? {
            end += 1;
        }
        if count == b'+' && end == at {
            return Ok(None);
        }
        loop {
            if let Some(found) = self.rest(end, rest, depth + 1)? {
                return Ok(Some(found));
            }
            match count {
                b'-' if self.accepts_at(item, end)? => end += 1,
                b'?' | b'*' | b'+' if end > at + usize::from(count == b'+') => end -= 1,
                _ => return Ok(None),
            }
        }
    }

    fn open(&mut self, capture: Capture, at: usize, rest: &[u8], depth: usize) -> Result<Option<usize>> {
        if self.captures.len() == MAX_CAPTURES {
            return Err(failure(self.lua, "too many captures"));
        }
        self.captures.push(capture);
        let end = self.rest(at, rest, depth + 1)?;
        if end.is_none() {
            self.captures.pop();
        }
        Ok(end)
    }

    fn close(&mut self, at: usize, rest: &[u8], depth: usize) -> Result<Option<usize>> {
        let mut innermost_first = self.captures.iter().enumerate().rev();
        let open = innermost_first.find_map(|(place, capture)| {
            if let Capture::Open(start) = capture { Some((place, *start)) } else { None }
        });
        let (place, start) = open.ok_or_else(|| failure(self.lua, "invalid pattern capture"))?;
        self.captures[place] = Capture::Text(start..at);
        let end = self.rest(at, rest, depth + 1)?;
        if end.is_none() {
            self.captures[place] = Capture::Open(start);
        }
        Ok(end)
    }

    /// `%bxy`
    fn balanced(&mut self, at: usize, open: u8, close: u8) -> Result<Option<usize>> {
        let mut unclosed = usize::from(self.text.get(at) == Some(&open));
        let mut end = at + 1;
        while let Some(&byte) = self.text.get(end).filter(|_| unclosed > 0) {
            self.step(1)?;
            end += 1;
            match byte {
                _ if byte == close && unclosed == 1 => return Ok(Some(end)),
                _ if byte == close => unclosed -= 1,
                _ => unclosed += usize::from(byte == open),
            }
        }
        Ok(None)
    }

    /// `%1` and its like, which match what a capture did.
    fn repeated(&mut self, at: usize, digit: u8) -> Result<Option<usize>> {
        match self.captures.get(usize::from(digit).wrapping_sub(b'1'.into())).cloned() {
            Some(Capture::Text(range)) => {
                self.step(range.len() / 16)?;
                Ok(self.text[at..].starts_with(&self.text[range.clone()]).then_some(at + range.len()))
            }
            Some(Capture::Position(_)) => Ok(None),
            _ => Err(failure(self.lua, "invalid capture index")),
        }
    }
}
