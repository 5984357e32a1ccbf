//! The built-in extractors.

use http::{HeaderName, Request};
use tower_fair_admission::{
    AddressExtractor, Class, ExtensionExtractor, Extractor, HeaderExtractor, Ticket,
};

use crate::{TENANT, request};

pub fn everything() -> HeaderExtractor {
    let name = HeaderName::from_static;
    HeaderExtractor::new(TENANT)
        .class(name("class"))
        .partition(name("partition"))
        .profile(name("profile"))
        .group(name("group"))
        .tier(name("tier"))
        .cost(name("cost"))
}

#[test]
fn only_the_given_headers_are_trusted() {
    let request = request(&[
        ("class", "bulk"),
        ("partition", "a"),
        ("profile", "b"),
        ("group", "c"),
        ("tier", "d"),
        ("cost", " 12 "),
    ]);
    let full = Ticket::new("acme")
        .class(Class::Bulk)
        .partition("a")
        .profile("b")
        .group("c")
        .tier("d")
        .cost(12);
    assert_eq!(everything().extract(&request), Some(full));
    assert_eq!(HeaderExtractor::new(TENANT).extract(&request), Some(Ticket::new("acme")));
}

#[test]
fn class_names_are_read_leniently_but_system_must_be_allowed() {
    for (given, class) in [
        (" InterActive\t", Class::Interactive),
        ("urgent", Class::Default),
        ("", Class::Default),
        ("system", Class::Default),
    ] {
        assert_eq!(
            everything().extract(&request(&[("class", given)])),
            Some(Ticket::new("acme").class(class))
        );
    }
    let allowed = everything().allow_system().extract(&request(&[("class", "SYSTEM")]));
    assert_eq!(allowed, Some(Ticket::new("acme").class(Class::System)));
}

#[test]
fn odd_optional_headers_are_ignored_or_clamped() {
    let odd =
        request(&[("class", "bulk"), ("class", "interactive"), ("group", " "), ("cost", "-3")]);
    assert_eq!(everything().extract(&odd), Some(Ticket::new("acme")));
    let huge = request(&[("cost", &"9".repeat(40))]);
    assert_eq!(everything().extract(&huge), Some(Ticket::new("acme").cost(u64::MAX)));
}

#[test]
fn a_doubtful_tenant_is_refused_and_a_missing_one_may_be_anonymous() {
    let with = |values: &[&[u8]]| {
        values
            .iter()
            .fold(Request::get("/"), |request, &value| request.header(TENANT, value))
            .body(())
            .unwrap()
    };
    let (strict, lenient) =
        (HeaderExtractor::new(TENANT), HeaderExtractor::new(TENANT).anonymous("guest"));
    for missing in [with(&[]), with(&[b" "])] {
        assert_eq!(
            (strict.extract(&missing), lenient.extract(&missing)),
            (None, Some(Ticket::new("guest")))
        );
    }
    for doubtful in [with(&[b"forged", b"real"]), with(&[b"\xff"])] {
        assert_eq!(lenient.extract(&doubtful), None);
    }
    assert_eq!(strict.extract(&with(&["münchen".as_bytes()])), Some(Ticket::new("münchen")));
}

#[test]
fn a_ticket_can_come_from_earlier_middleware() {
    let (mut request, ticket) = (request(&[]), Ticket::new("from auth").cost(3));
    assert_eq!(ExtensionExtractor::new().extract(&request), None);
    request.extensions_mut().insert(ticket.clone());
    assert_eq!(ExtensionExtractor::new().extract(&request), Some(ticket));
}

#[test]
fn a_subtenant_is_read_from_its_header() {
    let extractor = HeaderExtractor::new(crate::TENANT).subtenant("x-user".parse().unwrap());
    let ticket = extractor.extract(&crate::request(&[("x-user", " web ")]));
    assert_eq!(ticket, Some(Ticket::new("acme").subtenant("web")));
}

#[test]
fn a_client_cannot_choose_its_forwarded_address() {
    let tenant = |hops: usize, lines: &[&[u8]]| {
        let extractor = AddressExtractor::forwarded(
            "x-forwarded-for".parse().unwrap(),
            hops.try_into().unwrap(),
        );
        let request = lines.iter().fold(http::Request::get("/"), |request, &line| {
            request.header("x-forwarded-for", line)
        });
        extractor
            .extract(&request.body(()).unwrap())
            .map_or("refused".into(), |ticket| ticket.tenant().to_owned())
    };
    for (hops, lines, expected) in [
        (1, &[&b"9.9.9.9, 203.0.113.7"[..]][..], "203.0.113.7"),
        (1, &[b"\xff\"junk,", b"203.0.113.7:4711"], "203.0.113.7"),
        (2, &[b"9.9.9.9,203.0.113.7", b"10.0.0.1"], "203.0.113.7"),
        (1, &[b"::ffff:203.0.113.7"], "203.0.113.7"),
        (1, &[b"2001:DB8:1:2:a:b:c:d"], "2001:db8:1:2::/64"),
        (1, &[b"[2001:db8:1:2::9]:443"], "2001:db8:1:2::/64"),
        (1, &[b"[ffff:ffff:ffff:ffff::9]"], "ffff:ffff:ffff:ffff::/64"),
        (1, &[b"2001:db8:0:0:0:0:0:1:443"], "2001:db8::/64"),
        (2, &[b"203.0.113.7"], "refused"),
        (1, &[b"9.9.9.9, unknown"], "refused"),
        (1, &[b"9.9.9.9,"], "refused"),
        (1, &[], "refused"),
    ] {
        assert_eq!(tenant(hops, lines), expected, "{lines:?}");
    }
}

#[test]
fn cloudfronts_port_is_not_taken_for_a_part_of_the_address() {
    let header = "cloudfront-viewer-address";
    let extractor = AddressExtractor::forwarded(header.parse().unwrap(), 1.try_into().unwrap());
    let ticket = extractor.extract(&crate::request(&[(header, "2001:db8::5:6:7:8:443")]));
    assert_eq!(ticket.unwrap().tenant(), "2001:db8::/64");
}
