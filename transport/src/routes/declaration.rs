//! What is known of a route, and the macro that declares it.

use std::time::Duration;

use reqwest::Method;
use shared::base::units::Size;

use super::content::{Content, MakeSchema};

/// The limit on a body, unless its route sets another.
const SMALL_BODY: Size = Size(16 << 10);
/// A body has this long, and more for each byte that has come.
pub(crate) const BODY_TIME: Duration = Duration::from_secs(30);

/// Who may call a route.
pub trait Audience: Copy + 'static {
    /// Those who are told that a route does not exist. Others are refused as usual.
    const OF_UNKNOWN_ROUTES: Self;

    fn description(self) -> &'static str;

    /// Any one will do. With none, the request needs no credential but what its body holds.
    fn proofs(self) -> &'static [Proof];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    Certificate,
    Token,
}

/// A route as a type. What it lacks of a path parameter, a query and a body is `()`.
pub trait Route {
    type Audience: Audience;
    type Path;
    type Query;
    type Body;
    type Answer;

    fn declaration() -> Declaration<Self::Audience>;
}

/// A route as a value, from which it is served, guarded and documented.
pub struct Declaration<A> {
    /// The method and the path, such as `GET /v1/status`.
    pub(crate) line: &'static str,
    pub(crate) method: Method,
    pub(crate) path: &'static str,
    pub(crate) audience: A,
    pub(crate) summary: &'static str,
    pub(crate) body_limit: Size,
    pub(crate) body_time: Duration,
    pub(crate) path_schema: Option<MakeSchema>,
    pub(crate) query_schema: Option<MakeSchema>,
    pub(crate) request: Option<Content>,
    /// With none, success is 204.
    pub(crate) response: Option<Content>,
    pub(crate) other_statuses: Vec<(u16, &'static str)>,
}

impl<A> Declaration<A> {
    pub(crate) fn new(line: &'static str, audience: A, summary: &'static str) -> Self {
        let (method, path) = line.split_once(' ').expect("a route is a method and a path");
        assert!(path.matches('{').count() <= 1, "{line}: a path has one parameter at most");
        Self {
            line,
            method: method.parse().expect("a route begins with a method"),
            path,
            audience,
            summary: summary.trim(),
            body_limit: SMALL_BODY,
            body_time: BODY_TIME,
            path_schema: None,
            query_schema: None,
            request: None,
            response: None,
            other_statuses: Vec::new(),
        }
    }

    pub(crate) fn body_up_to(&mut self, limit: Size) {
        self.body_limit = limit;
    }

    /// For a body that is made as it is sent, and so may stall for long.
    pub(crate) fn body_within(&mut self, time: Duration) {
        self.body_time = time;
    }

    /// The media type of a `Raw` answer, if that is not plain bytes.
    pub(crate) fn serves(&mut self, media_type: &'static str) {
        self.response = Some(Content::Other(media_type));
    }

    /// Another status that is not a problem, and has no body.
    pub(crate) fn or_status(&mut self, status: u16, meaning: &'static str) {
        self.other_statuses.push((status, meaning));
    }
}

/// All routes of one server.
pub struct Declarations<A> {
    pub(crate) title: &'static str,
    /// The first that matches a request answers it.
    pub(crate) routes: Vec<Declaration<A>>,
}

/// Makes a type for each route, with a function `request`, and a function `declarations` for them all.
macro_rules! routes {
    (
        $title:literal for $who:ident;
        $(
            $(#[doc = $summary:literal])+
            $name:ident: $audience:ident, $method:ident $template:literal
            $(, path($path:ty))? $(, query($query:ty))? $(, body($form:ident $(<$json:ty>)?))?
            => $answer:ty $(, $option:ident($($argument:expr),*))*;
        )*
    ) => {
        pub fn declarations() -> $crate::routes::Declarations<$who> {
            let routes = vec![$(<$name as $crate::routes::Route>::declaration()),*];
            $crate::routes::Declarations { title: $title, routes }
        }

        $(
            $(#[doc = $summary])+
            #[derive(Clone, Copy)]
            pub struct $name;

            impl $crate::routes::Route for $name {
                type Audience = $who;
                type Path = routes!(@or_unit $($path)?);
                type Query = routes!(@or_unit $($query)?);
                type Body = routes!(@or_unit $($form $(<$json>)?)?);
                type Answer = $answer;

                fn declaration() -> $crate::routes::Declaration<$who> {
                    use $crate::routes::content::Described;
                    let line = concat!(stringify!($method), " ", $template);
                    let summary = concat!($($summary),+);
                    let mut route = $crate::routes::Declaration::new(line, $who::$audience, summary);
                    $(route.path_schema = Some(schemars::SchemaGenerator::subschema_for::<$path>);)?
                    $(route.query_schema = Some(<$query as schemars::JsonSchema>::json_schema);)?
                    $(route.request = <$form $(<$json>)?>::CONTENT;)?
                    route.response = <$answer>::CONTENT;
                    $(route.$option($($argument),*);)*
                    route
                }
            }

            impl $name {
                routes! {
                    @request ($(path: &$path,)? $(query: &$query,)?) ($($form $($json)?)?) $answer,
                    $crate::routes::Request::<$answer>::new(reqwest::Method::$method, $template)
                        $(.with_parameter(path as &$path))?
                        $(.with_query(query as &$query))?
                }
            }
        )*
    };
    (@or_unit) => { () };
    (@or_unit $given:ty) => { $given };
    (@request ($($parameter:tt)*) () $answer:ty, $head:expr) => {
        pub fn request($($parameter)*) -> $crate::routes::Request<$answer> {
            $head
        }
    };
    (@request ($($parameter:tt)*) (Json $json:ty) $answer:ty, $head:expr) => {
        pub fn request($($parameter)* body: &$json) -> $crate::routes::Request<$answer> {
            $head.with_json(body)
        }
    };
    (@request ($($parameter:tt)*) (Raw) $answer:ty, $head:expr) => {
        pub fn request<B>($($parameter)* body: B) -> $crate::routes::Request<$answer, B> {
            $head.with_body(body)
        }
    };
}

pub(super) use routes;
