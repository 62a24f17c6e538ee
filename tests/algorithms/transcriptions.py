"""Each algorithm's equations once more, as its paper has them: one client and one step at a time, in float64.

Only the random draws (cohorts, batches and the views' noise) come from the product.
The model is 4-5-3 with a LayerNorm and ReLU.
"""

import math
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F

RATE = 0.1
SHAPES = [(5, 4), (5,), (5,), (5,), (3, 5), (3,)]
SIZES = [20, 5, 5, 5, 15, 3]
BODY = slice(35)
NORM = slice(25, 35)
HEAD = slice(35, 53)


def features(w, x):
    weight, bias, gain, offset, *_ = (part.view(shape) for part, shape in zip(w.split(SIZES), SHAPES, strict=True))
    return (F.layer_norm(x @ weight.T + bias, (5,)) * gain + offset).relu()


def logits(w, x):
    return features(w, x) @ w[35:50].view(3, 5).T + w[50:]


def loss(w, x, y):
    return F.cross_entropy(logits(w, x), y)


def gradient(function, w, *arguments):
    w = w.detach().requires_grad_()
    return torch.autograd.grad(function(w, *arguments), w)[0]


def sgd(w, batches, function=loss, momentum=0.0):
    velocity = 0
    for batch in batches:
        velocity = momentum * velocity + gradient(function, w, *batch)
        w = w - RATE * velocity
    return w


def mean(values, weights):
    return sum(weights[k] * value for k, value in values.items()) / sum(weights[k] for k in values)


def fedavg(w, world):
    for cohort in world.rounds:
        w = mean({k: sgd(w, batches) for k, batches in cohort.items()}, world.sizes)
    return w, None


def fedprox(w, world, mu):
    for cohort in world.rounds:

        def proximal(theta, x, y, w=w):
            return loss(theta, x, y) + mu / 2 * (theta - w).square().sum()

        w = mean({k: sgd(w, batches, proximal) for k, batches in cohort.items()}, world.sizes)
    return w, None


def first_arrivals(w, world, mu, exponent):
    """The weights s(τ) and results of the first cohort, one for each round. tests/rounds has longer runs."""

    def proximal(theta, x, y):
        return loss(theta, x, y) + mu / 2 * (theta - w).square().sum()

    in_order = sorted(world.rounds[0], key=world.keys[0].get, reverse=True)
    return [((1 + age) ** -exponent, sgd(w, world.rounds[0][k], proximal)) for age, k in enumerate(in_order)]


def fedbuff(w, world, mu, exponent, **_):
    return w - sum(s * (w - result) for s, result in first_arrivals(w, world, mu, exponent)), None


def fedasync(w, world, alpha, mu, exponent, **_):
    for s, result in first_arrivals(w, world, mu, exponent):
        w = (1 - alpha * s) * w + alpha * s * result
    return w, None


def scaffold(w, world):
    controls = {k: torch.zeros_like(w) for k in world.sizes}
    for cohort in world.rounds:
        c = mean(controls, world.sizes)
        local = {}
        for k, batches in cohort.items():
            y = w
            for batch in batches:
                y = y - RATE * (gradient(loss, y, *batch) - controls[k] + c)
            local[k] = y
            controls[k] = controls[k] - c + (w - y) / (len(batches) * RATE)
        w = mean(local, world.sizes)
    return w, None


def fednova(w, world):
    for cohort in world.rounds:
        # ‖a‖₁: a gradient that has j steps to go counts 1 + ρ + ... + ρ^(j-1) times.
        a = {k: sum(0.5**i for j in range(1, len(each) + 1) for i in range(j)) for k, each in cohort.items()}
        directions = {k: (w - sgd(w, batches, momentum=0.5)) / a[k] for k, batches in cohort.items()}
        w = w - mean(a, world.sizes) * mean(directions, world.sizes)
    return w, None


def feddyn(w, world, alpha):
    linear = {k: torch.zeros_like(w) for k in world.sizes}
    h = 0
    for cohort in world.rounds:
        local = {}
        for k, batches in cohort.items():

            def dynamic(theta, x, y, w=w, k=k):
                return loss(theta, x, y) - linear[k] @ theta + alpha / 2 * (theta - w).square().sum()

            local[k] = sgd(w, batches, dynamic)
            linear[k] = linear[k] - alpha * (local[k] - w)
        h = h - alpha / len(world.sizes) * sum(theta - w for theta in local.values())
        w = sum(local.values()) / len(local) - h / alpha
    return w, None


def moon(w, world, mu, temperature):
    previous = {}
    for cohort in world.rounds:
        for k, batches in cohort.items():
            anchors = w, previous.get(k, w)

            def contrastive(theta, x, y, anchors=anchors):
                near, far = (
                    (F.cosine_similarity(features(theta, x), features(each, x)) / temperature).exp() for each in anchors
                )
                return loss(theta, x, y) - mu * (near / (near + far)).log().mean()

            previous[k] = sgd(w, batches, contrastive)
        w = mean({k: previous[k] for k in cohort}, world.sizes)
    return w, None


def dga(w, world, beta, **_):
    for cohort in world.rounds:
        local = {}
        weights = {}
        for k, batches in cohort.items():
            seen = [loss(sgd(w, batches[:t]), x, y) * len(y) for t, (x, y) in enumerate(batches)]
            local[k] = sgd(w, batches)
            weights[k] = (-beta * sum(seen) / sum(len(y) for _, y in batches)).exp()
        w = mean(local, weights)
    return w, None


def partly_personal(w, world, own):
    kept = dict.fromkeys(world.sizes, w[own])

    def joined(w, part):
        w = w.clone()
        w[own] = part
        return w

    for cohort in world.rounds:
        local = {k: sgd(joined(w, kept[k]), batches) for k, batches in cohort.items()}
        kept |= {k: theta[own] for k, theta in local.items()}
        w = joined(mean(local, world.sizes), w[own])
    return w, [joined(w, part) for part in kept.values()]


def local(w, world):
    return partly_personal(w, world, slice(None))


def fedbn(w, world):
    return partly_personal(w, world, NORM)


def fedper(w, world, personal_layers):
    return partly_personal(w, world, HEAD)


def ditto(w, world, lam):
    v = {}
    for cohort in world.rounds:
        for k, batches in cohort.items():
            v.setdefault(k, w)
            for batch in batches:
                v[k] = v[k] - RATE * (gradient(loss, v[k], *batch) + lam * (v[k] - w))
        w = mean({k: sgd(w, batches) for k, batches in cohort.items()}, world.sizes)
    return w, [v.get(k, w) for k in world.sizes]


def apfl(w, world, alpha, adaptive, alpha_steps):
    v = {}
    alphas = dict.fromkeys(world.sizes, torch.tensor(alpha, dtype=torch.float64))
    for cohort in world.rounds:
        local = dict.fromkeys(cohort, w)
        for k, batches in cohort.items():
            for step, (x, y) in enumerate(batches):
                own = v.get(k, w).detach().requires_grad_()
                a = alphas[k].detach().requires_grad_()
                loss(a * own + (1 - a) * local[k], x, y).backward()
                v[k] = (own - RATE * own.grad).detach()
                if adaptive and step < (alpha_steps or len(batches)):
                    alphas[k] = (a - RATE * a.grad).clamp(0, 1).detach()
                local[k] = local[k] - RATE * gradient(loss, local[k], x, y)
        w = mean(local, world.sizes)
    return w, [alphas[k] * v.get(k, w) + (1 - alphas[k]) * w for k in world.sizes]


def fedlabels(w, world, temperature, threshold, label_weight, kl_weight, anchor_weight, burn_in, **_):
    for round, (cohort, unlabelled) in enumerate(zip(world.rounds, world.unlabelled, strict=True), start=1):
        supervised = {k: sgd(w, batches) for k, batches in cohort.items()}
        if round < burn_in:
            w = mean(supervised, world.sizes)
            continue
        students = dict.fromkeys(cohort, w)
        counts = dict.fromkeys(cohort, 0)
        for k in cohort:
            for x, _ in unlabelled[k]:
                student = students[k].detach().requires_grad_()
                labelled = []
                agreeing = []
                for row in x[:, None]:
                    p, q = ((logits(each, row)[0] / temperature).softmax(0) for each in (w, supervised[k]))
                    winner, loser = (q, p) if q.var() > p.var() else (p, q)
                    if winner.max() > threshold:
                        labelled.append(loss(student, row, winner.argmax()[None]))
                        if p.argmax() == q.argmax():
                            divergence = (q * (q / (logits(student, row)[0] / temperature).softmax(0)).log()).sum()
                            agreeing.append(loser.var() / winner.var() * divergence)
                if labelled:
                    total = label_weight * sum(labelled) / len(labelled)
                    total = total + kl_weight * sum(agreeing) / max(len(agreeing), 1)
                    total = total + anchor_weight * sum(part.square().mean() for part in (student - w).split(SIZES))
                    total.backward()
                    students[k] = (student - RATE * student.grad).detach()
                    counts[k] = counts[k] + len(labelled)
        w = mean(supervised, world.sizes) / 2 + mean(students, {k: max(n, 1) for k, n in counts.items()}) / 2
    return w, None


def views(x, draws, noise, magnitude):
    normal, uniform = draws
    weak = x + noise * normal
    return weak, weak.where(uniform >= magnitude / 2, 0)


def strong_view(w, world, noise, magnitude, **_):
    for cohort, keys in zip(world.rounds, world.keys, strict=True):
        local = dict.fromkeys(cohort, w)
        for k, batches in cohort.items():
            for step, (x, y) in enumerate(batches):
                _, strong = views(x, world.view_draws(keys[k], step, len(x)), noise, magnitude)
                local[k] = sgd(local[k], [(strong, y)])
        w = mean(local, world.sizes)
    return w, None


def fixmatch(w, world, threshold, weight, unlabelled_ratio, noise, magnitude, **_):
    def both(theta, weak, strong, y):
        n = len(y)
        p = logits(theta, weak[n:]).detach().softmax(1)
        terms = (p.amax(1) >= threshold) * F.cross_entropy(logits(theta, strong[n:]), p.argmax(1), reduction="none")
        return loss(theta, weak[:n], y) + (weight * terms.mean() if len(terms) else 0)

    for cohort, streams, keys in zip(world.rounds, world.streams, world.keys, strict=True):
        local = dict.fromkeys(cohort, w)
        for k, batches in cohort.items():
            stream = iter(streams[k])
            for step, (x, y) in enumerate(batches):
                rows = torch.stack([*x, *islice(stream, unlabelled_ratio * len(x))])
                weak, strong = views(rows, world.view_draws(keys[k], step, len(rows)), noise, magnitude)
                local[k] = sgd(local[k], [(weak, strong, y)], both)
        w = mean(local, world.sizes)
    return w, None


def fedsam(w, world, rho):
    for cohort in world.rounds:
        local = {}
        for k, batches in cohort.items():
            theta = w
            velocity = 0
            for batch in batches:
                g = gradient(loss, theta, *batch)
                velocity = 0.5 * velocity + gradient(loss, theta + rho * g / (g.norm() + 1e-12), *batch)
                theta = theta - RATE * velocity
            local[k] = theta
        w = mean(local, world.sizes)
    return w, None


def fedlc(w, world, tau):
    def calibrated(k):
        counts = torch.tensor([(world.rows[k][1] == c).sum().item() or 1e-8 for c in range(3)], dtype=torch.float64)
        return lambda theta, x, y: F.cross_entropy(logits(theta, x) - tau / counts**0.25, y)

    for cohort in world.rounds:
        w = mean({k: sgd(w, batches, calibrated(k)) for k, batches in cohort.items()}, world.sizes)
    return w, None


def ifca(w, world, clusters, start):
    models = [w] * clusters if start == "copies" else world.models
    untrained = list(range(clusters)) if start == "copies" else []

    def best(k):
        return min(range(clusters), key=lambda j: loss(models[j], *world.rows[k]))

    for cohort in world.rounds:
        chosen = {k: untrained[world.shuffled[k] % len(untrained)] if untrained else best(k) for k in cohort}
        untrained = [j for j in untrained if j not in chosen.values()]
        members = [[sgd(models[j], cohort[k]) for k in cohort if chosen[k] == j] for j in range(clusters)]
        models = [
            sum(trained) / len(trained) if trained else model for trained, model in zip(members, models, strict=True)
        ]
    return models[max(range(clusters), key=lambda j: len(members[j]))], [models[best(k)] for k in world.sizes]


def fedproto(w, world, lam, predict):
    own = dict.fromkeys(world.sizes, w)
    prototypes = {}
    for cohort in world.rounds:

        def regularised(theta, x, y, prototypes=prototypes):
            found = features(theta, x)
            targets = torch.stack(
                [prototypes.get(label.item(), row.detach()) for row, label in zip(found, y, strict=True)]
            )
            return loss(theta, x, y) + lam * F.mse_loss(found, targets)

        sent = {}
        for k, batches in cohort.items():
            own[k] = sgd(own[k], batches, regularised)
            x, y = world.rows[k]
            for c in y.unique().tolist():
                sent.setdefault(c, []).append(features(own[k], x[y == c]).mean(0))
        prototypes = prototypes | {c: sum(each) / len(each) for c, each in sent.items()}
    if predict == "trained_head":
        return w, list(own.values())

    def nearest(k):
        """A head that gives -‖f - P‖², less what all classes share. A class that is ruled out is 1 below the mean."""
        has_trained = any(k in cohort for cohort in world.rounds)
        classes = world.rows[k][1].unique().tolist() if predict == "own_prototypes" and has_trained else range(3)
        weights = {c: 2 * prototypes[c] for c in classes}
        biases = {c: -prototypes[c].square().sum()[None] for c in classes}
        weight = sum(weights.values()) / len(classes)
        bias = sum(biases.values()) / len(classes) - 1
        return torch.cat([weights.get(c, weight) for c in range(3)] + [biases.get(c, bias) for c in range(3)])

    return w, [torch.cat([theta[BODY], nearest(k)]) for k, theta in own.items()]


def adapted_loss(frozen, a, rest, x, y):
    """The model of the LoRA methods. `rest` holds B, the LayerNorm and the head."""
    b, gain, offset, weight, bias = rest.split([10, 5, 5, 15, 3])
    hidden = F.layer_norm(x @ (frozen + b.view(5, 2) @ a.view(2, 4)).T, (5,)) * gain + offset
    return F.cross_entropy(hidden.relu() @ weight.view(3, 5).T + bias, y)


def ffa_lora(w, world):
    a = w[:8]
    rest = w[8:]
    for cohort in world.rounds:
        local = {k: sgd(rest, batches, partial(adapted_loss, *world.frozen, a)) for k, batches in cohort.items()}
        rest = mean(local, world.sizes)
    return torch.cat([a, rest]), None


def fedsa_lora(w, world):
    def both(theta, x, y):
        return adapted_loss(*world.frozen, theta[:8], theta[8:], x, y)

    a = w[:8]
    own = dict.fromkeys(world.sizes, w[8:])
    for cohort in world.rounds:
        local = {k: sgd(torch.cat([a, own[k]]), batches, both) for k, batches in cohort.items()}
        own |= {k: theta[8:] for k, theta in local.items()}
        a = mean({k: theta[:8] for k, theta in local.items()}, world.sizes)
    return torch.cat([a, w[8:]]), [torch.cat([a, rest]) for rest in own.values()]


def fedntd(w, world, beta, temperature):
    def distilling(theta, x, y, teacher):
        terms = []
        for own, taught, label in zip(logits(theta, x), logits(teacher, x), y, strict=True):
            others = [c for c in range(3) if c != label]
            p = (taught[others] / temperature).softmax(0)
            q = (own[others] / temperature).softmax(0)
            terms.append((p * (p / q).log()).sum())
        return loss(theta, x, y) + beta * temperature**2 * sum(terms) / len(terms)

    for cohort in world.rounds:
        w = mean({k: sgd(w, batches, partial(distilling, teacher=w)) for k, batches in cohort.items()}, world.sizes)
    return w, None


def fedexp(w, world, epsilon):
    for cohort in world.rounds:
        updates = [w - sgd(w, batches) for batches in cohort.values()]
        average = sum(updates) / len(updates)
        m = len(updates)
        rate = max(1, sum(each @ each for each in updates) / (2 * m * (average @ average + epsilon)))
        previous = w
        w = w - rate * average
    return (previous + w) / 2, None


def fedacg(w, world, mu, lam):
    m = 0
    for cohort in world.rounds:
        u = w + lam * m

        def regularised(theta, x, y, u=u):
            return loss(theta, x, y) + mu / 2 * (theta - u).square().sum()

        local = [sgd(u, batches, regularised) for batches in cohort.values()]
        w = sum(local) / len(local)
        m = lam * m + w - u
    return w, None


def qffl(w, world, q):
    for cohort in world.rounds:
        deltas = []
        h = []
        for k, batches in cohort.items():
            f = loss(w, *world.rows[k]) + 1e-10
            change = (w - sgd(w, batches)) / RATE
            deltas.append(f**q * change)
            h.append(q * f ** (q - 1) * (change @ change) + f**q / RATE)
        w = w - sum(deltas) / sum(h)
    return w, None


def joined_loss(body, head, x, y):
    return loss(torch.cat([body, head]), x, y)


def fedrep(w, world, head_epochs):
    body = w[BODY]
    heads = dict.fromkeys(world.sizes, w[HEAD])
    for round, cohort in enumerate(world.rounds, start=1):
        local = {}
        for k, batches in cohort.items():
            heads[k] = sgd(heads[k], world.batches(k, round, epochs=head_epochs), partial(joined_loss, body))
            local[k] = sgd(body, batches, lambda body, x, y, k=k: joined_loss(body, heads[k], x, y))
        body = mean(local, world.sizes)
    return torch.cat([body, w[HEAD]]), [torch.cat([body, head]) for head in heads.values()]


def fedbabu(w, world, finetune_epochs, finetune_lr):
    body = w[BODY]
    head = w[HEAD]
    for cohort in world.rounds:
        local = {k: sgd(body, each, lambda body, x, y: joined_loss(body, head, x, y)) for k, each in cohort.items()}
        body = mean(local, world.sizes)
    w = torch.cat([body, head])
    return w, [sgd(w, world.batches(k, 3, "scoring", epochs=finetune_epochs)) for k in world.sizes]


def lg_fedavg(w, world, shared_layers):
    return partly_personal(w, world, {1: BODY, 2: slice(25)}[shared_layers])


def per_fedavg(w, world, alpha, hessian_free, delta):
    for round, cohort in enumerate(world.rounds, start=1):
        local = {}
        for k, batches in cohort.items():
            theta = w
            inner, third = (world.batches(k, round, shuffle=number) for number in (1, 2))
            for first, second, last in zip(inner, batches, third, strict=True):
                v = gradient(loss, theta - alpha * gradient(loss, theta, *first), *second)
                if hessian_free:
                    difference = gradient(loss, theta + delta * v, *last) - gradient(loss, theta - delta * v, *last)
                    v = v - alpha * difference / (2 * delta)
                theta = theta - RATE * v
            local[k] = theta
        w = mean(local, world.sizes)
    return w, [w - alpha * gradient(loss, w, *world.batches(k, 3, "scoring")[0]) for k in world.sizes]


def pfedme(w, world, lam, personal_steps, personal_lr, personal_decay):
    def envelope(theta, v, x, y):
        return loss(theta, x, y) + lam / 2 * (theta - v).square().sum() + personal_decay / 2 * theta.square().sum()

    personal = {}
    beta = 1.5
    for cohort in world.rounds:
        local = {}
        for k, batches in cohort.items():
            theta = v = w
            for batch in batches:
                for _ in range(personal_steps):
                    theta = theta - personal_lr * gradient(envelope, theta, v, *batch)
                v = v - RATE * lam * (v - theta)
            local[k] = v
            personal[k] = theta
        w = (1 - beta) * w + beta * mean(local, world.sizes)
    return w, [personal.get(k, w) for k in world.sizes]


def fedrod(w, world):
    def balanced(theta, x, y, counts):
        weighted = counts * logits(theta, x).exp()
        return -(weighted[range(len(y)), y] / weighted.sum(1)).log().mean()

    def personal(head, theta, x, y):
        return F.cross_entropy(logits(theta, x) + features(theta, x) @ head[:15].view(3, 5).T + head[15:], y)

    heads = dict.fromkeys(world.sizes, torch.zeros_like(w[HEAD]))
    for cohort in world.rounds:
        local = {}
        for k, batches in cohort.items():
            counts = torch.bincount(world.rows[k][1], minlength=3).double().clamp(min=1e-8)
            theta = w
            velocity = 0
            own_velocity = 0
            for batch in batches:
                own_velocity = 0.5 * own_velocity + gradient(personal, heads[k], theta, *batch)
                velocity = 0.5 * velocity + gradient(balanced, theta, *batch, counts)
                theta = theta - RATE * velocity
                heads[k] = heads[k] - RATE * own_velocity
            local[k] = theta
        w = mean(local, world.sizes)
    return w, [torch.cat([w[BODY], w[HEAD] + head]) for head in heads.values()]


def fltrust(w, world):
    for round, cohort in enumerate(world.rounds, 1):
        root = w - sgd(w, world.servers_batches(round, {"epochs": 2, "batch_size": 4}))
        updates = [w - sgd(w, batches) for batches in cohort.values()]
        trust = [max(0, float(update @ root / update.norm() / root.norm())) for update in updates]
        if sum(trust):
            w = w - sum(t * u * root.norm() / u.norm() for t, u in zip(trust, updates, strict=True)) / sum(trust)
    return w, None


def fedamp(w, world, alpha, sigma, lam):
    own = dict.fromkeys(world.sizes, w)
    for cohort in world.rounds:
        before = dict(own)
        for k, batches in cohort.items():
            xi = {
                j: alpha / sigma * torch.exp(-(before[k] - before[j]).square().sum() / sigma) for j in cohort if j != k
            }
            xi = {j: value / max(1, sum(xi.values())) for j, value in xi.items()}
            u = (1 - sum(xi.values())) * before[k] + sum(value * before[j] for j, value in xi.items())

            def pulled(theta, x, y, u=u):
                return loss(theta, x, y) + lam / (2 * alpha) * (theta - u).square().sum()

            own[k] = sgd(before[k], batches, pulled)
    return w, list(own.values())


def feddf(w, world, steps, lr, batch_size, temperature):
    for round, cohort in enumerate(world.rounds, 1):
        teachers = {k: sgd(w, batches) for k, batches in cohort.items()}
        student = mean(teachers, world.sizes).requires_grad_()
        adam = torch.optim.Adam([student], lr)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
        for x, _ in world.servers_batches(round, {"steps": steps, "batch_size": batch_size}):
            target = (sum(logits(teacher, x) for teacher in teachers.values()) / len(teachers) / temperature).softmax(1)
            adam.zero_grad()
            F.kl_div((logits(student, x) / temperature).log_softmax(1), target, reduction="batchmean").backward()
            torch.nn.utils.clip_grad_norm_([student], 5)
            adam.step()
            cosine.step()
        w = student.detach()
    return w, None


def heterofl(w, world, widths, scaler, mask_classes, redraw):
    """Each client trains the full vector, of which its loss reads only a slice."""
    assert not redraw
    for cohort in world.rounds:
        total = torch.zeros_like(w)
        count = torch.zeros_like(w)
        for k, batches in cohort.items():
            width = widths[k % len(widths)]
            d = math.ceil(5 * width)
            has = F.one_hot(world.rows[k][1], 3).amax(0) if mask_classes else torch.ones(3, dtype=torch.long)

            def narrow(theta, x, y, d=d, width=width, has=has):
                a, b, gain, offset, head, bias = (p.view(s) for p, s in zip(theta.split(SIZES), SHAPES, strict=True))
                hidden = (x @ a[:d].T + b[:d]) / (width if scaler else 1)
                hidden = (F.layer_norm(hidden, (d,)) * gain[:d] + offset[:d]).relu()
                return F.cross_entropy((hidden @ head[:, :d].T + bias) * has, y)

            units = (torch.arange(5) < d).long()
            held = torch.cat([units.repeat_interleave(4), units, units, units, has.outer(units).flatten(), has])
            total += held * sgd(w, batches, narrow)
            count += held
        w = torch.where(count > 0, total / count, w)
    return w, None


def gossip(w, world):
    own = dict.fromkeys(world.sizes, w)
    n = len(world.sizes)
    for cohort in world.rounds:
        trained = {k: sgd(own[k], batches) for k, batches in cohort.items()}
        neighbours = {k: [j for j in ((k - 1) % n, (k + 1) % n) if j in cohort] for k in cohort}
        for k, near in neighbours.items():
            weights = {j: 1 / (1 + max(len(near), len(neighbours[j]))) for j in near}
            own[k] = (1 - sum(weights.values())) * trained[k] + sum(weights[j] * trained[j] for j in near)
    return sum(own.values()) / n, list(own.values())


def diloco(w, world):
    own = {k: w.clone().requires_grad_() for k in world.sizes}
    adamw = {k: torch.optim.AdamW([theta], lr=0.01, eps=0.001) for k, theta in own.items()}
    velocity = 0
    for cohort in world.rounds:
        for k, batches in cohort.items():
            own[k].data.copy_(w)
            for batch in batches:
                own[k].grad = gradient(loss, own[k], *batch)
                adamw[k].step()
        outer = w - mean({k: own[k].detach() for k in cohort}, world.sizes)
        velocity = 0.9 * velocity + outer
        w = w - 0.7 * (outer + 0.9 * velocity)
    return w, None
