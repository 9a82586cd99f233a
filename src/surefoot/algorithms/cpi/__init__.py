"""Conservative Policy Iteration (CPI), on a known model or from samples.

Source: Kakade and Langford (2002), "Approximately Optimal Approximate Reinforcement Learning".
Values are normalised as in that paper, for a discount γ and a restart distribution μ:

    V(s) = (1 − γ)·E Σₜ γᵗ·rₜ        value; Q is scaled alike, and A(s, a) = Q(s, a) − V(s)
    η(π) = E_{s∼μ} V(s)              objective
    d(s) = (1 − γ)·Σₜ γᵗ·P(sₜ = s)   discounted state distribution of π
    𝔸(π′) = E_{s∼d, a∼π′} A(s, a)    policy advantage of a candidate π′
    OPT = max_π′ 𝔸(π′)               an ε-greedy chooser returns a π′ with 𝔸 ≥ OPT − ε
    R                                width of the reward range
    π ← (1 − α)·π + α·π′             update, mixed at every step

Array axes: S states, A actions, N samples, D packed observation size, C limits, and K = 1 + C signals
(the reward, then each limited cost).
"""
