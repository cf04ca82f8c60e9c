//! Pairs each declared route with a handler that has its types.

use actix_web::web::{self, Data, Json, Path, Payload, Query, ReqData};
use actix_web::{FromRequest, Handler, HttpRequest, HttpResponse, Responder};

use super::server::Answer;
use crate::routes::content::{Exists, IfChanged, NoContent, Raw};
use crate::routes::{Declaration, Declarations, Route};

/// A route with its handler.
pub struct Handled<A> {
    pub(crate) route: Declaration<A>,
    pub(crate) handler: actix_web::Route,
}

pub fn handle<R, F, Args>(_: R, handler: F) -> Handled<R::Audience>
where
    R: Route,
    F: Handler<Args>,
    Args: FromRequest + InputOf<R> + 'static,
    F::Output: Responder + Gives<R::Answer> + 'static,
{
    Handled { route: R::declaration(), handler: web::to(handler) }
}

/// What a server serves.
pub struct Api<A> {
    pub title: &'static str,
    pub routes: Vec<Handled<A>>,
}

impl<A> Api<A> {
    /// Panics unless each declared route has exactly one handler.
    pub fn new(declared: Declarations<A>, handled: impl IntoIterator<Item = Handled<A>>) -> Self {
        let mut handled: Vec<_> = handled.into_iter().collect();
        let mut routes = Vec::new();
        for Declaration { line, .. } in declared.routes {
            let at = handled.iter().position(|it| it.route.line == line);
            routes.push(handled.swap_remove(at.unwrap_or_else(|| panic!("{line} has no handler"))));
        }
        if let Some(extra) = handled.first() {
            panic!("{} has two handlers", extra.route.line);
        }
        Self { title: declared.title, routes }
    }
}

/// What a handler of the route `R` may take.
pub trait InputOf<R> {}

impl<R> InputOf<R> for HttpRequest {}
impl<R, T> InputOf<R> for Data<T> {}
impl<R, T: Clone> InputOf<R> for ReqData<T> {}
impl<R: Route<Path = T>, T> InputOf<R> for Path<T> {}
impl<R: Route<Query = T>, T> InputOf<R> for Query<T> {}
impl<R: Route<Body = Json<T>>, T> InputOf<R> for Json<T> {}
impl<R: Route<Body = Raw>> InputOf<R> for Payload {}

macro_rules! inputs {
    ($(($($part:ident)*))*) => {$(
        impl<R, $($part: InputOf<R>),*> InputOf<R> for ($($part,)*) {}
    )*};
}
inputs!(() (A) (A B) (A B C) (A B C D) (A B C D E));

/// What a handler may return, if its route's answer is `A`.
pub trait Gives<A> {}

impl Gives<Raw> for HttpResponse {}
impl Gives<Raw> for &'static str {}
impl Gives<NoContent> for NoContent {}
impl Gives<Exists> for Exists {}
impl<T> Gives<Json<T>> for Json<T> {}
impl<T> Gives<IfChanged<T>> for IfChanged<T> {}
impl<A, T: Gives<A>> Gives<A> for Answer<T> {}
