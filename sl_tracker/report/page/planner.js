// Chooses the run for a budget as `plan` does. The law itself is not here: its values are read from the
// tables that analysis/budget_lab.py made.

// Reads a table at a point, by a polynomial through the `order` nearest knots on each axis.
function interpolate({ params, tokens }, rows, order, size, data) {
  const weigh = (knots, place) => {
    const at = Math.min(Math.max(place, knots[0]), knots.at(-1));
    const above = knots.findIndex((knot) => knot > at);
    const first = Math.min(Math.max((above < 0 ? knots.length : above) - order / 2, 0), knots.length - order);
    const near = knots.slice(first, first + order);
    return [first, near.map((own) => near.reduce((weight, other) => (other === own ? weight : (weight * (at - other)) / (own - other)), 1))];
  };
  const [[row, down], [column, across]] = [weigh(params, Math.log10(size)), weigh(tokens, Math.log10(data))];
  let sum = 0;
  for (let i = 0; i < order; i++) for (let j = 0; j < order; j++) sum += down[i] * across[j] * (rows[row + i][column + j] ?? NaN);
  return sum;
}

// Finds where `holds` stops holding, between a value at which it holds and one at which it may not.
function boundary(holds, inside, outside, steps = 40) {
  if (holds(outside)) return outside;
  for (let step = 0; step < steps; step++) {
    const middle = Math.sqrt(inside * outside);
    if (holds(middle)) inside = middle;
    else outside = middle;
  }
  return inside;
}

// A golden-section search in the logarithm.
function minimize(value, low, high) {
  const golden = (Math.sqrt(5) - 1) / 2;
  let [near, far] = [Math.log(low), Math.log(high)];
  let best = near + golden * (far - near);
  let least = value(Math.exp(best));
  for (let step = 0; step < 40; step++) {
    const trial = far + golden * (near - far);
    const found = value(Math.exp(trial));
    if (found < least) [far, best, least] = [best, trial, found];
    else [near, far] = [far, trial];
  }
  return Math.exp(best);
}

function discounted(amount, unique, repeats) {
  return unique && amount > unique ? unique * (1 - repeats * Math.expm1((1 - amount / unique) / repeats)) : amount;
}

// The law under the constraints in `asked`, which has the keywords of `plan`. A run is {params, tokens, loss}.
class Tradeoff {
  constructor(lab, regime, asked) {
    Object.assign(this, { lab, regime, asked });
    this.cap = asked.max_params ?? Infinity;
    this.sizes = asked.params?.filter((size) => size <= this.cap);
    this.mostTokens = (asked.unique_tokens ?? Infinity) * (asked.max_epochs ?? Infinity);
  }

  anyShape() {
    return new Tradeoff(this.lab, this.regime, { ...this.asked, max_params: null, params: null, tokens_per_param: null });
  }

  cost(size) {
    const { lasting, fading, rate, smallest } = this.lab.cost;
    return 6 * size * Math.exp(lasting + fading * Math.max(size / smallest, 1) ** -rate);
  }

  spent({ params, tokens }) {
    return this.cost(params) * (tokens + this.asked.served_tokens / 3);
  }

  loss(size, data) {
    const { regime, asked, lab } = this;
    const worth = discounted(data, asked.unique_tokens, regime.token_repeats) * asked.quality;
    return Math.exp(interpolate(lab.law, lab.law.log_loss, 8, discounted(size, regime.suited_params, regime.param_repeats), worth));
  }

  // The tokens that the budget buys for this size, which are under one if it cannot be afforded.
  affordable(size, budget) {
    return Math.min(budget / this.cost(size) - this.asked.served_tokens / 3, this.mostTokens);
  }

  lossOn(size, budget) {
    return this.loss(size, Math.max(this.affordable(size, budget), 1));
  }

  largest(budget) {
    return boundary((size) => this.affordable(size, budget) >= 1, 1, Math.min(this.cap, budget * 10));
  }

  // Gives the run with the lowest loss, or undefined if none fits in the budget.
  best(budget) {
    const ratio = this.asked.tokens_per_param;
    const tokensOf = (size) => (ratio ? ratio * size : this.affordable(size, budget));
    const fits = (size) => this.affordable(size, budget) * (1 + 1e-12) >= (ratio ? ratio * size : 1);
    const search = () =>
      ratio ? boundary(fits, 1, Math.min(this.cap, budget)) : minimize((size) => this.lossOn(size, budget), 1, this.largest(budget));
    return (this.sizes ?? [search()])
      .filter(fits)
      .map((params) => ({ params, tokens: tokensOf(params), loss: this.loss(params, tokensOf(params)) }))
      .sort((one, other) => one.loss - other.loss)[0];
  }

  // The smallest budget that reaches a loss which `budget` is known to reach.
  enough(loss, budget) {
    return boundary((less) => this.best(less)?.loss <= loss, budget, 10, 26);
  }

  // The smallest and the largest size whose loss on the budget is at most `limit`.
  valley(budget, limit) {
    const [best, inside] = [this.best(budget).params, (size) => this.lossOn(size, budget) <= limit];
    return [boundary(inside, best, 1), boundary(inside, best, this.largest(budget))];
  }

  // How far an end of a 95% interval lies from the best fit, as a factor.
  spread(name, size, data) {
    return Math.exp(interpolate(this.regime, this.regime[name], 4, size, (data * this.asked.quality) / this.lab.request.quality));
  }

  lossInterval({ params, tokens, loss }) {
    return [loss * Math.min(this.spread("low", params, tokens), 1), loss * Math.max(this.spread("high", params, tokens), 1)];
  }

  // A draw prefers a larger model wherever parameters buy more than the tokens that they displace. So each
  // end of the size's interval lies where the matching end of that ratio's interval balances.
  sizeInterval({ params }, budget) {
    if (this.sizes || this.asked.tokens_per_param) return [params, params];
    const step = 1.001;
    const prefersLarger = (name, size) => {
      const data = this.affordable(size, budget);
      if (data >= this.mostTokens) return true;
      const displaced = Math.log(this.affordable(size / step, budget) / this.affordable(size * step, budget)) / (2 * Math.log(step));
      const fromSize = this.loss(size / step, data) - this.loss(size * step, data);
      return fromSize * this.spread(name, size, data) > displaced * (this.loss(size, data / step) - this.loss(size, data * step));
    };
    const largest = this.largest(budget);
    const endOf = (beyond, factor) => {
      const next = (size) => Math.min(Math.max(size * factor, 1), largest);
      let size = params;
      while (next(size) !== size && beyond(next(size))) size = next(size);
      return boundary(beyond, size, next(size), 12);
    };
    return [endOf((size) => !prefersLarger("gain_low", size), 0.5), endOf((size) => prefersLarger("gain_high", size), 2)];
  }
}

// Gives the run for a budget with the trade-off that chose it, or undefined if there is none.
function solve(lab, asked, budget) {
  const [fresh, repeating = fresh] = lab.regimes.map((regime) => new Tradeoff(lab, regime, asked));
  const tradeoff = fresh.best(budget)?.tokens < 0.999 * asked.unique_tokens ? fresh : repeating;
  const run = tradeoff.best(budget);
  if (!run) return undefined;
  const nearly = run.loss * (1 + lab.negligible);
  const isLimited = asked.unique_tokens || asked.params || asked.max_params;
  const idle = isLimited && tradeoff.best(tradeoff.spent(run) / 2)?.loss <= nearly;
  if (idle) budget = tradeoff.enough(nearly, budget);
  return { ...(idle ? tradeoff.best(budget) : run), tradeoff, budget, idle };
}

// Gives all that the lab shows of a run.
function describe(lab, asked, run) {
  const { tradeoff, params, tokens, loss } = run;
  const [free, spent] = [tradeoff.anyShape(), tradeoff.spent(run)];
  const best = free.best(spent);
  const isHeld = asked.params || asked.tokens_per_param || params >= 0.9999 * tradeoff.cap;
  const flops = tradeoff.cost(params) * tokens;
  return {
    ...run,
    free,
    best,
    spent,
    flops,
    isHeld,
    serving: (tradeoff.cost(params) * asked.served_tokens) / 3,
    losses: tradeoff.lossInterval(run),
    sizes: tradeoff.sizeInterval(run, run.budget),
    valley: free.valley(spent, best.loss + asked.within),
    extraLoss: isHeld ? Math.max(loss - best.loss, 0) : 0,
    wasted: isHeld ? 1 - free.enough(loss, spent) / spent : 0,
    epochs: asked.unique_tokens && tokens / asked.unique_tokens,
  };
}
