//! Lua 5.1 in a sandbox, with the libraries and conversions that Redis gives a script. It knows nothing of the store: a
//! script's commands go to a function that the caller passes in.
//!
//! | Module | Job |
//! |---|---|
//! | `interpreter` | compiles and runs scripts |
//! | `functions` | libraries, which register the functions that FCALL runs |
//! | `budget` | the limits on one run |
//! | `sandbox` | what a script can see, and the standard functions that had to be tamed |
//! | `library` | what the libraries below share |
//! | `errors` | raising errors from Rust, and showing them to scripts and to clients |
//! | `patterns`, `strings` | Lua's pattern matching, written again so that the budget can stop it |
//! | `redis`, `convert` | the `redis` table, and values to and from replies |
//! | `json`, `json_decoder`, `msgpack`, `bit`, `structs` | the libraries `cjson`, `cmsgpack`, `bit` and `struct` |

mod bit;
mod budget;
mod convert;
mod errors;
mod functions;
mod interpreter;
mod json;
mod json_decoder;
mod library;
mod msgpack;
mod patterns;
mod redis;
mod sandbox;
mod shebang;
mod strings;
mod structs;
#[cfg(test)]
mod tests;

pub use budget::{KillSwitch, Limits, Stop};
pub use functions::library_name;
pub use interpreter::{Interpreters, Invocation};
pub use shebang::Flags;
