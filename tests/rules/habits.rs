//! What users of tower expect of any middleware and its types.

use std::convert::Infallible;

use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::Load;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_fair_admission::{Class, FairAdmissionLayer, Ticket};

use crate::support::{Line, admission, policy, secs};

#[tokio::test(start_paused = true)]
async fn a_balancer_prefers_the_admission_with_less_to_do() {
    let (mut busy, idle) = (Line::new(policy(2)), admission(policy(2)));
    busy.send(5, Ticket::new("hog"));
    let services = [("busy", busy.admission.clone()), ("idle", idle)].map(|(name, admission)| {
        FairAdmissionLayer::new(admission, Ticket::clone)
            .layer(service_fn(move |_| async move { Ok::<_, Infallible>(name) }))
    });
    assert_eq!(services.each_ref().map(Load::load), [5, 0]);
    let mut balance = Balance::new(ServiceList::new::<Ticket>(services));
    for _ in 0..10 {
        assert_eq!(balance.ready().await.unwrap().call(Ticket::new("acme")).await.unwrap(), "idle");
    }
}

#[test]
fn the_inner_service_can_be_reached() {
    let mut service = FairAdmissionLayer::new(admission(policy(1)), Ticket::clone).layer(1);
    *service.get_mut() += 1;
    assert_eq!((*service.get_ref(), service.into_inner()), (2, 2));
}

#[test]
fn a_ticket_gives_back_what_it_was_given() {
    let ticket =
        Ticket::new("t").subtenant("u").partition("a").profile("b").group("c").tier("d").route("e");
    let ticket = ticket.class(Class::Bulk).cost(7).slots(3).weight(2.0).timeout(secs(1.0)).exempt();
    let names = [
        Ticket::get_subtenant,
        Ticket::get_partition,
        Ticket::get_profile,
        Ticket::get_group,
        Ticket::get_tier,
        Ticket::get_route,
    ];
    assert_eq!(names.map(|get| get(&ticket).unwrap()), ["u", "a", "b", "c", "d", "e"]);
    assert_eq!((ticket.get_class(), ticket.get_cost(), ticket.get_slots()), (Class::Bulk, 7, 3));
    assert_eq!((ticket.get_weight(), ticket.get_timeout()), (Some(2.0), Some(secs(1.0))));
    assert!(ticket.is_exempt() && !ticket.releases_at_head());
}

#[test]
fn a_class_reads_its_own_name_in_any_case() {
    for class in [Class::Bulk, Class::Default, Class::Interactive, Class::System] {
        assert_eq!(class.to_string().to_uppercase().parse(), Ok(class));
    }
    assert!("urgent".parse::<Class>().unwrap_err().to_string().contains("`interactive`"));
}

#[tokio::test(start_paused = true)]
async fn a_permit_knows_how_long_it_waited() {
    let mut line = Line::blocked(policy(1));
    line.send(1, Ticket::new("acme"));
    tokio::time::sleep(secs(7_200.125)).await;
    assert_eq!(line.take().1.waited(), secs(0.0));
    tokio::time::sleep(secs(1.0)).await;
    let (_, permit) = line.take();
    assert_eq!([permit.waited(), permit.meter().waited()], [secs(7_200.125); 2]);
}
