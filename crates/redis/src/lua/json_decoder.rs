//! `cjson.decode`. It takes more than JSON, as Redis's does, and scripts rely on that: NaN, infinities and hexadecimal
//! numbers, and any byte but zero in a string. So no strict parser can stand in for it.

use mlua::{Lua, Result, Value};

use super::{budget, errors::failure};

/// What decoding a value counts for in the budget.
const STEPS_PER_VALUE: u64 = 8;

pub(super) fn decode(lua: &Lua, text: &[u8], max_depth: usize) -> Result<Value> {
    if text.len() >= 2 && text[..2].contains(&0) {
        return Err(failure(lua, "JSON parser does not support UTF-16 or UTF-32"));
    }
    let text = &text[..memchr::memchr(0, text).unwrap_or(text.len())];
    let mut decoder = Decoder { lua, text, at: 0, token_at: 0, max_depth };
    let first = decoder.token()?;
    let value = decoder.value(first, 0)?;
    match decoder.token()? {
        Token::End => Ok(value),
        other => decoder.expected("the end", other),
    }
}

enum Token {
    /// A bracket, a brace, a colon or a comma.
    Mark(u8),
    Scalar(Value),
    End,
    Invalid(&'static str),
}

/// Builds Lua's values as the text is read, so that they count toward the limit on memory.
struct Decoder<'a> {
    lua: &'a Lua,
    text: &'a [u8],
    at: usize,
    /// Where the last token began, or went wrong.
    token_at: usize,
    max_depth: usize,
}

impl Decoder<'_> {
    fn value(&mut self, token: Token, depth: usize) -> Result<Value> {
        budget::charge(self.lua, STEPS_PER_VALUE)?;
        let (close, comma_or_close) = match token {
            Token::Scalar(value) => return Ok(value),
            Token::Mark(b'[') => (b']', "comma or array end"),
            Token::Mark(b'{') => (b'}', "comma or object end"),
            other => return self.expected("value", other),
        };
        if depth >= self.max_depth {
            let problem = format_args!(
                "Found too many nested data structures ({}) at character {}",
                depth + 1,
                self.at
            );
            return Err(failure(self.lua, problem));
        }
        let table = self.lua.create_table()?;
        let mut token = self.token()?;
        if matches!(token, Token::Mark(mark) if mark == close) {
            return Ok(Value::Table(table));
        }
        loop {
            if close == b']' {
                table.raw_push(self.value(token, depth + 1)?)?;
            } else {
                let Token::Scalar(key @ Value::String(_)) = token else {
                    return self.expected("object key string", token);
                };
                let first = match self.token()? {
                    Token::Mark(b':') => self.token()?,
                    other => return self.expected("colon", other),
                };
                table.raw_set(key, self.value(first, depth + 1)?)?;
            }
            token = match self.token()? {
                Token::Mark(b',') => self.token()?,
                Token::Mark(mark) if mark == close => return Ok(Value::Table(table)),
                other => return self.expected(comma_or_close, other),
            };
        }
    }

    fn expected<T>(&self, what: &str, found: Token) -> Result<T> {
        let found = match found {
            Token::Mark(b'{') => "T_OBJ_BEGIN",
            Token::Mark(b'}') => "T_OBJ_END",
            Token::Mark(b'[') => "T_ARR_BEGIN",
            Token::Mark(b']') => "T_ARR_END",
            Token::Mark(b':') => "T_COLON",
            Token::Mark(_) => "T_COMMA",
            Token::Scalar(Value::String(_)) => "T_STRING",
            Token::Scalar(Value::Boolean(_)) => "T_BOOLEAN",
            Token::Scalar(Value::LightUserData(_)) => "T_NULL",
            Token::Scalar(_) => "T_NUMBER",
            Token::End => "T_END",
            Token::Invalid(why) => why,
        };
        Err(failure(
            self.lua,
            format_args!("Expected {what} but found {found} at character {}", self.token_at + 1),
        ))
    }

    fn token(&mut self) -> Result<Token> {
        self.at += self.text[self.at..].iter().take_while(|byte| b" \t\n\r".contains(byte)).count();
        self.token_at = self.at;
        let rest = &self.text[self.at..];
        let is_word = |word: &[u8]| rest.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(word));
        let (length, token) = match rest {
            [] => (0, Token::End),
            [mark @ (b'{' | b'}' | b'[' | b']' | b':' | b','), ..] => (1, Token::Mark(*mark)),
            [b'"', ..] => return self.string(),
            [b't', b'r', b'u', b'e', ..] => (4, Token::Scalar(Value::Boolean(true))),
            [b'f', b'a', b'l', b's', b'e', ..] => (5, Token::Scalar(Value::Boolean(false))),
            [b'n', b'u', b'l', b'l', ..] => (4, Token::Scalar(Value::NULL)),
            [b'0'..=b'9' | b'-' | b'+', ..] => return self.number(),
            _ if is_word(b"nan") || is_word(b"inf") => return self.number(),
            _ => (0, Token::Invalid("invalid token")),
        };
        self.at += length;
        Ok(token)
    }

    /// Whatever Lua itself takes for a number.
    fn number(&mut self) -> Result<Token> {
        let rest = &self.text[self.at..];
        let length =
            rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
        self.at += length;
        let number = self.lua.coerce_number(Value::String(self.lua.create_string(&rest[..length])?))?;
        Ok(number.map_or(Token::Invalid("invalid number"), |number| Token::Scalar(Value::Number(number))))
    }

    fn string(&mut self) -> Result<Token> {
        let mut decoded = Vec::new();
        self.at += 1;
        loop {
            let rest = &self.text[self.at..];
            let plain = memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
            decoded.extend_from_slice(&rest[..plain]);
            self.at += plain;
            let (length, escaped) = match &rest[plain..] {
                [] => (0, Err("unexpected end of string")),
                [b'"', ..] => break,
                [_, b'u', ..] => match unicode_escape(&rest[plain..]) {
                    Some(found) => (6 * found.len_utf16(), Ok(found)),
                    None => (0, Err("invalid unicode escape code")),
                },
                [_, rest @ ..] => {
                    let place = br#""\/bfnrt"#.iter().position(|letter| rest.first() == Some(letter));
                    (
                        2,
                        place
                            .map(|place| char::from(b"\"\\/\x08\x0c\n\r\t"[place]))
                            .ok_or("invalid escape code"),
                    )
                }
            };
            match escaped {
                Ok(found) => decoded.extend_from_slice(found.encode_utf8(&mut [0; 4]).as_bytes()),
                Err(why) => {
                    self.token_at = self.at;
                    return Ok(Token::Invalid(why));
                }
            }
            self.at += length;
        }
        self.at += 1;
        Ok(Token::Scalar(Value::String(self.lua.create_string(decoded)?)))
    }
}

/// The character that the `\uXXXX` at the start of `text` stands for, together with the next if they are a pair.
fn unicode_escape(text: &[u8]) -> Option<char> {
    let units = text.chunks_exact(6).map_while(|escape| {
        let digits = escape.strip_prefix(br"\u")?;
        digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
    });
    char::decode_utf16(units).next()?.ok()
}
