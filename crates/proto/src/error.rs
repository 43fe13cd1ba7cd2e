//! The one error of the API, and its forms in HTTP, gRPC and the log.

use serde::Serialize;
use shardwright_placement::InvalidName;
use tonic::metadata::MetadataValue;
use utoipa::ToSchema;

use crate::stored::reply::Refusal;

const CODE_KEY: &str = "shardwright-code";
const HELP_KEY: &str = "shardwright-help-bin";

macro_rules! codes {
    ($($(#[$doc:meta])* $code:ident = $text:literal, $http:literal, $grpc:ident;)*) => {
        /// What kind of failure it was. Only [`Code::Unknown`] leaves open whether a write took effect.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, ToSchema)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])* $code,)*
        }

        impl Code {
            /// The code as HTTP spells it, such as `version_conflict`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$code => $text,)* }
            }

            #[doc(hidden)]
            pub fn http_status(self) -> u16 {
                match self { $(Self::$code => $http,)* }
            }

            fn grpc(self) -> tonic::Code {
                match self { $(Self::$code => tonic::Code::$grpc,)* }
            }

            /// A code from a later release counts as a refusal.
            fn parse(text: &str) -> Self {
                match text { $($text => Self::$code,)* _ => Self::Conflict }
            }
        }
    };
}

codes! {
    /// The request is malformed.
    Invalid = "invalid", 400, InvalidArgument;
    /// It has no valid token.
    Unauthenticated = "unauthenticated", 401, Unauthenticated;
    /// Its token does not allow this.
    Forbidden = "forbidden", 403, PermissionDenied;
    /// There is no such map, group, version or member.
    NotFound = "not_found", 404, NotFound;
    /// The present state does not allow it.
    Conflict = "conflict", 409, FailedPrecondition;
    /// The worker's incarnation has ended. It must serve nothing until it has attached again.
    LeaseLost = "lease_lost", 409, FailedPrecondition;
    /// The map is not at the version or the generation that was named.
    VersionConflict = "version_conflict", 409, Aborted;
    /// The version is no longer kept.
    Compacted = "compacted", 410, OutOfRange;
    /// The request is past a stated limit.
    TooLarge = "too_large", 413, InvalidArgument;
    /// The controller is too busy. Nothing was applied.
    Overloaded = "overloaded", 429, ResourceExhausted;
    /// No leader could be reached. Nothing was applied.
    Unavailable = "unavailable", 503, Unavailable;
    /// The write may or may not have taken effect, and may still do so.
    Unknown = "unknown", 504, DeadlineExceeded;
}

/// A failure, with its cause and perhaps the next step.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, ToSchema)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// The kind of failure, for programs.
    pub code: Code,
    /// The cause, for people.
    pub message: String,
    /// What to do about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub help: Option<String>,
}

impl Error {
    /// Whether the write may have taken effect. After any other error it certainly did not.
    pub fn is_outcome_unknown(&self) -> bool {
        self.code == Code::Unknown
    }

    #[doc(hidden)]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), help: None }
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::Invalid, message)
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Whether the same request could succeed a moment later.
    #[doc(hidden)]
    pub fn is_transient(&self) -> bool {
        matches!(self.code, Code::Overloaded | Code::Unavailable | Code::Unknown)
    }

    /// The error that a controller put in `status`, if it came from one.
    pub(crate) fn from_status(status: &tonic::Status) -> Option<Self> {
        let code = Code::parse(status.metadata().get(CODE_KEY)?.to_str().ok()?);
        let help = status.metadata().get_bin(HELP_KEY).and_then(|help| help.to_bytes().ok());
        let help = help.map(|help| String::from_utf8_lossy(&help).into_owned());
        Some(Self { code, message: status.message().to_owned(), help })
    }
}

#[doc(hidden)]
impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let mut status = Self::new(error.code.grpc(), error.message);
        status.metadata_mut().insert(CODE_KEY, MetadataValue::from_static(error.code.as_str()));
        if let Some(help) = error.help {
            status.metadata_mut().insert_bin(HELP_KEY, MetadataValue::from_bytes(help.as_bytes()));
        }
        status
    }
}

impl From<InvalidName> for Error {
    fn from(error: InvalidName) -> Self {
        Self::invalid(error.to_string())
    }
}

#[doc(hidden)]
impl From<Error> for Refusal {
    fn from(Error { code, message, help }: Error) -> Self {
        Self { code: code.as_str().to_owned(), message, help }
    }
}

#[doc(hidden)]
impl From<Refusal> for Error {
    fn from(Refusal { code, message, help }: Refusal) -> Self {
        Self { code: Code::parse(&code), message, help }
    }
}
